#!lua flags=no-writes
-- Reads a page of the impression log. KEYS: log. ARGV: the first and last position, max_entries, max_bytes.
-- Returns the id of the log's oldest entry, then the id, owners, payload and sequence number of each entry read.
local oldest = redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)[1]
local start, remaining_entries, remaining_bytes = ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[4])
local page = {}
while remaining_entries > 0 and remaining_bytes > 0 do
  local entries = redis.call('XRANGE', KEYS[1], start, ARGV[2], 'COUNT', math.min(remaining_entries, 4))
  if #entries == 0 then break end
  for _, entry in ipairs(entries) do
    local fields = entry[2]
    page[#page + 1] = {entry[1], fields[2], fields[6], fields[8]}
    start, remaining_bytes = '(' .. entry[1], remaining_bytes - #fields[2] - #fields[6]
  end
  remaining_entries = remaining_entries - #entries
end
return {oldest and oldest[1] or '0-0', page}
