#!lua flags=allow-oom
-- Replaces the prefix of a value, unless that has changed, and keeps what was appended since.
-- KEYS: a key that is deleted when the generation is freed, the value, and optionally a key for the removed rows.
-- ARGV: the old prefix, the new one, and the removed rows.
local value = redis.call('GET', KEYS[2])
if redis.call('EXISTS', KEYS[1]) == 0 or not value or value:sub(1, #ARGV[1]) ~= ARGV[1] then return end
redis.call('SET', KEYS[2], ARGV[2] .. value:sub(#ARGV[1] + 1))
if KEYS[3] then redis.call('APPEND', KEYS[3], ARGV[3]) end
