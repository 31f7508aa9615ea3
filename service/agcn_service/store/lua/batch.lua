#!lua flags=allow-oom
-- The steps of a staged batch, whose memory is already allocated. ARGV: the batch's id, the step, then its argument.
local id, step = ARGV[1], ARGV[2]

if step == 'commit' then -- The number of chunks. Returns 0 if a part of the batch was discarded or lost.
  if redis.call('HLEN', batch) ~= ARGV[3] + 1 then return 0 end
  redis.call('HSET', batch, 'count', ARGV[3], 'next', 0, 'flags', '')
  redis.call('HDEL', batch, 'owners')
  redis.call('RPUSH', queue, id)
  return 1
end

if step == 'drain' then -- Appends one chunk, if the batch is first in the queue. Returns the id that is first afterwards.
  if redis.call('LINDEX', queue, 0) == id then
    local count, index, flags = unpack(redis.call('HMGET', batch, 'count', 'next', 'flags'))
    if count then
      redis.call('HSET', batch, 'next', index + 1, 'flags', flags .. append_chunk(redis.call('HGET', batch, index)))
      redis.call('HDEL', batch, index)
      redis.call('ZADD', batches, format_integer(get_time()), id)
    end
    if not count or index + 1 == tonumber(count) then redis.call('LPOP', queue) end
  end
  return redis.call('LINDEX', queue, 0)
end

-- The other steps delete the batch, unless it is queued, and return its flags and the log's last position.
if redis.call('LPOS', queue, id) then return end
if step == 'erase' then -- The owner that an uncommitted batch must have.
  if not (redis.call('HGET', batch, 'owners') or ''):find(ARGV[3], 1, true) then return end
elseif step == 'expire' then -- The microseconds for which the batch must have been idle.
  if tonumber(redis.call('ZSCORE', batches, id) or 0) + ARGV[3] > get_time() then return end
end
local flags = redis.call('HGET', batch, 'flags')
redis.call('UNLINK', batch)
redis.call('ZREM', batches, id)
return {flags, load_counts().last}
