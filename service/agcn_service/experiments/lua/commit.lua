#!lua
-- Runs commands unless another worker has committed since `version` was read. KEYS: the state, then the commands' keys.
-- ARGV: the version, then for each command its name, its argument count, and its arguments.
if (redis.call('HGET', KEYS[1], 'version') or '0') ~= ARGV[1] then return 0 end
redis.call('HINCRBY', KEYS[1], 'version', 1)
local offset = 2
for key_index = 2, #KEYS do
  local last_offset = offset + 1 + ARGV[offset + 1]
  redis.call(ARGV[offset], KEYS[key_index], unpack(ARGV, offset + 2, last_offset))
  offset = last_offset + 1
end
return 1
