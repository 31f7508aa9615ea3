#!lua flags=allow-oom
-- The registry of workers. KEYS: the registry hash. ARGV: the operation, then its arguments.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local barrier, tick, tick_time = unpack(redis.call('HMGET', KEYS[1], 'barrier', 'tick', 'tick_time'))
local function format_integer(number) return string.format('%d', number) end

if ARGV[1] == 'barrier' then -- Returns a new barrier. It is at least the time, so it still grows if the hash is lost.
  barrier = format_integer(math.max(now, (barrier or 0) + 1))
  redis.call('HSET', KEYS[1], 'barrier', barrier)
  return barrier
end

-- 'heartbeat': the worker's field, its acknowledged barrier, and the ticks after which a registration expires.
-- Heartbeats advance the tick, by one a second at most, so an outage of the store expires no registration.
tick = tonumber(tick or 0)
if math.abs(now - (tick_time or 0)) >= 1000000 then
  tick = tick + 1
  redis.call('HSET', KEYS[1], 'tick', tick, 'tick_time', format_integer(now))
  local fields = redis.call('HGETALL', KEYS[1])
  for i = 1, #fields, 2 do
    local heartbeat_tick = fields[i + 1]:match(' (%d+)$')
    if heartbeat_tick and tick - heartbeat_tick >= tonumber(ARGV[4]) then redis.call('HDEL', KEYS[1], fields[i]) end
  end
end
redis.call('HSET', KEYS[1], ARGV[2], ARGV[3] .. ' ' .. format_integer(tick))
