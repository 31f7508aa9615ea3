#!lua flags=no-writes
-- Reads feedback until max_bytes is reached. KEYS: state, feedback, unmatched. ARGV: max_bytes, then request keys.
-- Returns the results' version, and a value or nil for each of the leading request keys.
local values, remaining_bytes = {}, tonumber(ARGV[1])
for index = 2, #ARGV do
  local value = redis.call('HGET', KEYS[2], ARGV[index]) or redis.call('HGET', KEYS[3], ARGV[index])
  values[index - 1] = value
  remaining_bytes = remaining_bytes - (value and #value or 0)
  if remaining_bytes <= 0 then break end
end
return {redis.call('HGET', KEYS[1], 'version') or '0', values}
