#!lua flags=allow-oom
-- Sets fields of a hash to JSON arrays, unless the array that is there starts with a greater number.
for i = 1, #ARGV, 2 do
  local old = redis.call('HGET', KEYS[1], ARGV[i])
  if not old or cjson.decode(old)[1] <= cjson.decode(ARGV[i + 1])[1] then
    redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
  end
end
