#!lua
-- Appends the chunk in ARGV[1]. Returns nothing, and appends nothing, while a committed batch must go first.
if redis.call('EXISTS', queue) == 1 then return end
local flags, state = append_chunk(ARGV[1])
return {flags, state.last, state.bytes, redis.call('EXISTS', index_tasks)}
