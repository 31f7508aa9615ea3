#!lua flags=allow-oom
-- Appends a block of fingerprints, also on a full store: trimming the events then frees more than this takes.
-- KEYS: the stream. ARGV: the block's header and its content.
redis.call('XADD', KEYS[1], '*', ARGV[1], ARGV[2])
