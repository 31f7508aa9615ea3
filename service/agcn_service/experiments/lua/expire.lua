#!lua flags=allow-oom
-- Deletes the oldest page of a feedback hash if it is before min_position or the hash exceeds max_bytes.
-- KEYS: state, the hash, its expiry list. An element of the list is a position of 16 digits, then fields of 16 bytes.
-- ARGV: the state's field that counts the hash's bytes, the overhead of a field, min_position, max_bytes.
local page = redis.call('LINDEX', KEYS[3], 0)
if not page then return 0 end
local byte_count = tonumber(redis.call('HGET', KEYS[1], ARGV[1]) or 0)
if tonumber(page:sub(1, 16)) >= tonumber(ARGV[3]) and byte_count <= tonumber(ARGV[4]) then return 0 end
local offset, freed_bytes = 17, 0
while offset < #page and freed_bytes < 4194304 do
  local field = page:sub(offset, offset + 15)
  local length = redis.call('HSTRLEN', KEYS[2], field)
  if redis.call('HDEL', KEYS[2], field) == 1 then freed_bytes = freed_bytes + length + ARGV[2] end
  offset = offset + 16
end
if offset < #page then
  redis.call('LSET', KEYS[3], 0, page:sub(1, 16) .. page:sub(offset))
else
  redis.call('LPOP', KEYS[3])
end
redis.call('HSET', KEYS[1], ARGV[1], string.format('%d', byte_count - freed_bytes))
-- A commit that read this feedback must not write it back, where nothing would expire it.
redis.call('HINCRBY', KEYS[1], 'version', 1)
return 1
