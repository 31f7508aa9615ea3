#!lua
-- Mutates one partition, if its cursor is the expected one. Returns the cursor and the KEYS indices of oversized records.
-- KEYS: the cursor, then a key for each mutation.
-- ARGV: the expected cursor, the new one, the maximum bytes of rows, then three for each mutation.
local cursor = redis.call('GET', KEYS[1])
if cursor ~= ARGV[1] then return {cursor} end
local max_row_bytes, oversized = tonumber(ARGV[3]), {}

local operations = {}
function operations.append(key, header, row)
  local length = redis.call('APPEND', key, row)
  if length == #row then redis.call('SET', key, header .. row) end
  if length - #header <= max_row_bytes then return false end
  -- The record's content block may be longer than the empty one in `header`.
  local content_bytes = struct.unpack('<I2', redis.call('GETRANGE', key, 12, 13)) - struct.unpack('<I2', header, 13)
  return length - #header - content_bytes > max_row_bytes
end
-- `location` is the offset of the record's content block, and the index of the attribute whose tokens are replaced.
function operations.tokens(key, location, tokens)
  local record, start, index = redis.call('GET', key), struct.unpack('<I2I2', location)
  for _ = 1, index do start = start + 4 + 4 * struct.unpack('<I4', record, start + 1) end
  local old_bytes = 4 + 4 * struct.unpack('<I4', record, start + 1)
  local length = struct.pack('<I2', struct.unpack('<I2', record, 13) + #tokens - old_bytes)
  redis.call('SET', key, record:sub(1, 12) .. length .. record:sub(15, start) .. tokens .. record:sub(start + old_bytes + 1))
end
function operations.set(key, _, text) redis.call('SET', key, text) end
function operations.create(key, header) redis.call('SET', key, header, 'NX') end
function operations.patch(key, offset, bytes) redis.call('SETRANGE', key, offset, bytes) end
function operations.label(key, code, text) redis.call('HSET', key, code, text) end
function operations.add(key, node) redis.call('SADD', key, node) end
function operations.remove(key, node) redis.call('SREM', key, node) end
function operations.delete(key) redis.call('DEL', key) end

for i = 2, #KEYS do
  if operations[ARGV[3 * i - 2]](KEYS[i], ARGV[3 * i - 1], ARGV[3 * i]) then oversized[#oversized + 1] = i end
end
redis.call('SET', KEYS[1], ARGV[2])
return {ARGV[2], oversized}
