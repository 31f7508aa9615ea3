#!lua flags=allow-oom
-- The lease that allows one load at a time. KEYS: state, generations. ARGV: the step, then its arguments.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local owner, expiry = unpack(redis.call('HMGET', KEYS[1], 'loading', 'lease'))
local function format_integer(number) return string.format('%d', number) end

if ARGV[1] == 'acquire' then -- The lease's duration and the partitions. Returns a new generation, or 0 and the expiry.
  if tonumber(expiry or 0) > now then return {0, tonumber(expiry)} end
  local generation = math.max(now, (owner or 0) + 1)
  redis.call('HSET', KEYS[1], 'loading', format_integer(generation), 'lease', format_integer(now + ARGV[2]))
  redis.call('HSET', KEYS[2], format_integer(generation), ARGV[3])
  return {generation, 0}
end
if owner ~= ARGV[2] then return 0 end
if ARGV[1] == 'renew' then -- The generation and the lease's duration.
  redis.call('HSET', KEYS[1], 'lease', format_integer(now + ARGV[3]))
elseif ARGV[1] == 'release' then
  redis.call('HDEL', KEYS[1], 'lease')
elseif ARGV[1] == 'activate' then
  redis.call('HSET', KEYS[1], 'generation', owner)
  redis.call('HSETNX', KEYS[1], 'feed', '0-0')
end
return 1
