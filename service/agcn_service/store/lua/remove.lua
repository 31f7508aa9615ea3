#!lua flags=allow-oom
-- Removes some of the oldest entries. Returns 1 if it must be called again, the number removed, and the log's bytes.
-- ARGV: an owner, or '' for any; the last position to remove; the log's bytes at which to stop, or -1.
local owner, last, target_bytes = ARGV[1], ARGV[2], tonumber(ARGV[3])
local state, removed, cost, has_more = load_counts(), 0, 0, 0
-- The owners index must be complete before it is searched.
if run_index_task() then return {1, 0, state.bytes} end
if state.bytes <= target_bytes then return {0, 0, state.bytes} end

local function remove_entry(position, owners, dedup_key, payload)
  removed, cost = removed + 1, cost + 1 + update_index('ZREM', position, owners) + (#owners + #payload) / 512
  if dedup_key ~= '' then redis.call('SREM', dedup_keys, dedup_key) end
  redis.call('XDEL', log, position)
  if tonumber(position) > state.unmeasured then
    state.bytes = math.max(0, state.bytes - estimate_memory(owners, payload))
  end
  return cost >= 320 or state.bytes <= target_bytes
end

if owner == '' then
  has_more = visit_entries('XRANGE', '-', last, remove_entry)
else
  -- Positions have 16 digits, so they sort as text.
  for _, member in ipairs(redis.call('ZRANGEBYLEX', owner_index, '[' .. owner, '[' .. owner .. last, 'LIMIT', 0, 128)) do
    has_more = 1
    redis.call('ZREM', owner_index, member)
    if visit_entries('XRANGE', member:sub(9), member:sub(9), remove_entry) == 1 then break end
  end
end
if removed > 0 then
  flush_index('ZREM')
  if redis.call('XLEN', log) == 0 then state.bytes, state.unmeasured = 0, 0 end
  save_counts(state)
end
return {math.max(has_more, redis.call('EXISTS', index_tasks)), removed, state.bytes}
