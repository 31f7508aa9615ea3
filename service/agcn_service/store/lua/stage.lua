#!lua
-- Stages a batch. ARGV: its id, then 'owners' and the owners of all its entries, or a chunk's index and the chunk.
-- 'owners' opens the batch, so a batch that was discarded stays empty.
if ARGV[2] ~= 'owners' and redis.call('EXISTS', batch) == 0 then return end
redis.call('HSET', batch, ARGV[2], ARGV[3])
redis.call('ZADD', batches, format_integer(get_time()), ARGV[1])
