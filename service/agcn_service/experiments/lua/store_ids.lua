#!lua flags=allow-oom
-- Adds ids to the id dictionary, or renews their time. KEYS: ids, id_times, state.
-- ARGV: the overhead of an id in bytes, then the key and text of each id. Returns the dictionary's size in bytes.
-- It runs on a full store, for the migration: the caller then evicts down to a limit that follows the free memory.
local time = redis.call('TIME')
local position, added_bytes = string.format('%d', time[1] * 1000000 + time[2]), 0
for index = 2, #ARGV, 2 do
  if redis.call('ZADD', KEYS[2], position, ARGV[index]) == 1 then
    redis.call('HSET', KEYS[1], ARGV[index], ARGV[index + 1])
    added_bytes = added_bytes + #ARGV[index + 1] + ARGV[1]
  end
end
return redis.call('HINCRBY', KEYS[3], 'id_bytes', string.format('%d', added_bytes))
