#!lua flags=no-writes
-- KEYS: log, counts.
local time, counts = redis.call('TIME'), redis.call('HMGET', KEYS[2], 'appended', 'last')
return {redis.call('XLEN', KEYS[1]), counts[1] or 0, counts[2] or 0, time[1] * 1000000 + time[2]}
