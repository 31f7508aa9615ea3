"""A scan of every key, field, member and value of a Redis server."""

import redis


def read_contents(client, key):
    match client.type(key):
        case b"string":
            return [client.get(key) or b""]
        case b"hash":
            return [part for pair in client.hgetall(key).items() for part in pair]
        case b"list":
            return client.lrange(key, 0, -1)
        case b"set":
            return client.smembers(key)
        case b"zset":
            return client.zrange(key, 0, -1)
        case b"stream":
            return [part for _, fields in client.xrange(key) for pair in fields.items() for part in pair]
        case b"none":  # Deleted since SCAN returned it.
            return []
        case key_type:
            raise AssertionError(f"Cannot scan {key!r} of type {key_type!r}.")


def find_keys_containing(client: redis.Redis, text: str, pattern: str = "*") -> list[bytes]:
    """Return the keys matching `pattern` whose name or contents hold `text`, which must need no JSON escaping."""
    keys = set(client.scan_iter(pattern, count=1000))
    return sorted(key for key in keys if any(text.encode() in part for part in (key, *read_contents(client, key))))
