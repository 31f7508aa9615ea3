#!lua
-- A write that reaches the append-only file and the replicas, and leaves no key. KEYS: an unused key.
redis.call('SET', KEYS[1], '')
redis.call('DEL', KEYS[1])
