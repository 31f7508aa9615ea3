#!lua flags=no-writes
-- ARGV: the first position, the last one, and the maximum number of entries.
-- Returns 1 if the range may hold more entries, then the position and payload of each entry.
local reply, max_length = {0}, 2 * ARGV[3]
reply[1] = visit_entries('XRANGE', ARGV[1], ARGV[2], function(position, _, _, payload)
  local length = #reply
  reply[length + 1], reply[length + 2] = position, payload
  return length + 2 > max_length
end)
return reply
