#!lua
-- Merges changes of nodes into the overrides, each once. Returns how many it handled before its limit in bytes.
-- KEYS: overrides, deleted_users. ARGV: the node and the JSON of each change.
local bytes = 0
for i = 1, #ARGV, 2 do
  local stored = redis.call('HGET', KEYS[1], ARGV[i]) or '{"position": "0"}'
  local change, override = cjson.decode(ARGV[i + 1]), cjson.decode(stored)
  if tonumber(override.position) < tonumber(change.position) then
    if change.deleted_at then
      if override.deleted_at and tonumber(override.deleted_at) > tonumber(change.deleted_at) then
        change.deleted_at = override.deleted_at
      end
      override = {}
      if not change.id then redis.call('SADD', KEYS[2], ARGV[i]) end
    end
    for field, value in pairs(change) do override[field] = value end
    redis.call('HSET', KEYS[1], ARGV[i], cjson.encode(override))
  end
  bytes = bytes + #stored + #ARGV[i + 1]
  if bytes >= 32768 then return (i + 1) / 2 end
end
return #ARGV / 2
