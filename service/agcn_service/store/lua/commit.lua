#!lua
-- Moves a generation's cursor, if it is the expected one, and publishes the changes to records.
-- KEYS: state, feed, progress, then the recent edges of some edge types.
-- ARGV: the generation, the expected cursor, the new one, the changed nodes, the appended rows, JSON of numbers to
-- raise and of numbers to set once, then the rows for each edge type.
-- Returns the current generation, the cursor, and the bytes of each type's rows.
local current, cursor = redis.call('HGET', KEYS[1], 'generation'), redis.call('HGET', KEYS[3], 'cursor')
if not cursor then return {current, cursor} end
if current == ARGV[1] and #ARGV[4] + #ARGV[5] > 0 then
  local previous_id = redis.call('HGET', KEYS[1], 'feed')
  local min_id = string.format('%d', (redis.call('TIME')[1] - 10) * 1000)
  local entry_id = redis.call('XADD', KEYS[2], 'MINID', min_id, '*',
    'after', previous_id, 'nodes', ARGV[4], 'rows', ARGV[5])
  redis.call('HSET', KEYS[1], 'feed', entry_id)
end
if cursor ~= ARGV[2] then return {current, cursor} end

for field, number in pairs(cjson.decode(ARGV[6])) do
  local stored = redis.call('HGET', KEYS[3], field)
  if not stored or tonumber(stored) < tonumber(number) then redis.call('HSET', KEYS[3], field, number) end
end
for field, number in pairs(cjson.decode(ARGV[7])) do redis.call('HSETNX', KEYS[3], field, number) end
local lengths = {}
for i = 4, #KEYS do lengths[i - 3] = redis.call('APPEND', KEYS[i], ARGV[i + 4]) end
redis.call('HSET', KEYS[3], 'cursor', ARGV[3])
return {current, ARGV[3], lengths}
