#!lua flags=allow-oom
-- Removes ids from the id dictionary. KEYS: ids, id_times, state.
-- ARGV: the overhead of an id in bytes, then 'keys' and the keys to remove, or 'oldest', min_position, max_bytes and
-- max_count, to remove the oldest ids that exceed a bound. Returns how many were removed.
local byte_count, removed_count = tonumber(redis.call('HGET', KEYS[3], 'id_bytes') or 0), 0

local function remove_id(key)
  if redis.call('ZREM', KEYS[2], key) == 0 then return end
  byte_count, removed_count = byte_count - redis.call('HSTRLEN', KEYS[1], key) - ARGV[1], removed_count + 1
  redis.call('HDEL', KEYS[1], key)
end

if ARGV[2] == 'keys' then
  for index = 3, #ARGV do remove_id(ARGV[index]) end
else
  local oldest = redis.call('ZRANGE', KEYS[2], 0, ARGV[5] - 1, 'WITHSCORES')
  for index = 1, #oldest, 2 do
    if tonumber(oldest[index + 1]) >= tonumber(ARGV[3]) and byte_count <= tonumber(ARGV[4]) then break end
    remove_id(oldest[index])
  end
end
if removed_count > 0 then redis.call('HSET', KEYS[3], 'id_bytes', string.format('%d', byte_count)) end
return removed_count
