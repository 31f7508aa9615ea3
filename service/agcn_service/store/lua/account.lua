#!lua flags=allow-oom
-- Does one step of deferred bookkeeping: an index task or, if ARGV[1] is 1, the size of entries that 0.1.0 wrote.
-- Returns 1 if it must be called again, and the log's bytes.
local state, count = load_counts(), 0
if run_index_task() then return {1, state.bytes} end
if ARGV[1] ~= '1' or state.unmeasured == 0 then return {0, state.bytes} end
local has_more = visit_entries('XREVRANGE', format_integer(state.unmeasured), '-', function(position, owners, _, payload)
  state.bytes, state.unmeasured, count = state.bytes + estimate_memory(owners, payload), position - 1, count + 1
  return count == 512
end)
if has_more == 0 then state.unmeasured = 0 end
save_counts(state)
return {has_more, state.bytes}
