#!lua
-- Removes a node from some of its neighbours in one partition, if the cursor and the checkpoint are the expected ones.
-- The checkpoint is "POSITION NEIGHBOUR": the log entry, and the last neighbour that is done, in ascending order.
-- The cursor moves only with the partition's last neighbour. Returns the cursor, and the checkpoint's neighbour or ''.
-- KEYS: the cursor, the checkpoint, then the record and the older rows of each neighbour.
-- ARGV: the expected cursor, the expected neighbour, the entry's position, the node, the bytes of a header and of a row,
-- the partition's last neighbour, then each neighbour and its number of edges to the node.
local position, node, header_bytes, row_bytes = ARGV[3], ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])
local cursor = redis.call('GET', KEYS[1])
local checkpoint = (redis.call('GET', KEYS[2]) or ''):match('^' .. position .. ' (.*)') or ''
if cursor ~= ARGV[1] or checkpoint ~= ARGV[2] then return {cursor, checkpoint} end

-- Removes the rows that have the node at `offset`. Returns the remaining bytes, and the number of removed rows.
local function remove_rows(text, start, size, offset)
  local kept, from, index = {}, 1, text:find(node, start + 1, true)
  while index do
    if (index - 1 - start) % size == offset then
      kept[#kept + 1] = text:sub(from, index - offset - 1)
      from = index - offset + size
    end
    index = text:find(node, index + 1, true)
  end
  if #kept == 0 then return text, 0 end
  return table.concat(kept) .. text:sub(from), #kept
end

local bytes = 0
for i = 3, #KEYS, 2 do
  local record, older = unpack(redis.call('MGET', KEYS[i], KEYS[i + 1]))
  if record then
    local dropped, _, id_bytes = struct.unpack('<I4c8I2', record)
    local remaining, removed_count = remove_rows(record, header_bytes + math.ceil(id_bytes / 4) * 4, row_bytes, 8)
    if removed_count > 0 then redis.call('SET', KEYS[i], remaining) end
    -- The edges that were not found had been dropped, and only count towards the degree.
    local missing = ARGV[i + 6] - removed_count
    if missing > 0 then redis.call('SETRANGE', KEYS[i], 0, struct.pack('<I4', math.max(0, dropped - missing))) end
  end
  if older then
    local remaining, removed_count = remove_rows(older, 0, 9, 0)
    if removed_count > 0 then redis.call('SET', KEYS[i + 1], remaining) end
  end
  checkpoint, bytes = ARGV[i + 5], bytes + #(record or '') + #(older or '')
  if bytes >= 262144 then break end
end
if #KEYS > 2 and checkpoint ~= ARGV[7] then
  redis.call('SET', KEYS[2], position .. ' ' .. checkpoint)
  return {cursor, checkpoint}
end
redis.call('DEL', KEYS[2])
redis.call('SET', KEYS[1], position)
return {position, ''}
