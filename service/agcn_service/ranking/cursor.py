"""The cursor of a recommendation's pages. It lists the items that were shown, so any worker can continue it.

It is URL-safe Base64 of a checksum, an expiry time and the keys. It needs no secret, since it can only exclude items.
"""

from base64 import b64decode, urlsafe_b64encode

import numpy as np
import orjson
import xxhash

from agcn_core.arrays import Int64Array
from agcn_core.config.rules import MAX_RANK
from agcn_core.errors import FieldError
from agcn_core.timestamps import HOUR, get_wall_time
from agcn_service.schemas import RecommendRequest

CURSOR_LIFETIME_MS = HOUR


def _compute_checksum(request: RecommendRequest, payload: bytes) -> bytes:
    return xxhash.xxh3_64_digest(
        orjson.dumps((request.scenario, request.source, request.user, request.recent)) + payload
    )


def encode_cursor(request: RecommendRequest, shown_keys: Int64Array) -> str | None:
    """Return the cursor for the page after `shown_keys`, or None if those are MAX_RANK or more."""
    if len(shown_keys) >= MAX_RANK:
        return None
    payload = (get_wall_time() + CURSOR_LIFETIME_MS).to_bytes(8, "little") + shown_keys.tobytes()
    return urlsafe_b64encode(_compute_checksum(request, payload) + payload).decode().rstrip("=")


def decode_cursor(request: RecommendRequest) -> Int64Array:
    """Return the keys of the items on the earlier pages.

    Raises:
        FieldError: If `request.cursor` is damaged, belongs to another request, or has expired.
    """
    if request.cursor is None:
        return np.empty(0, np.int64)
    try:
        content = b64decode(request.cursor + "=" * (-len(request.cursor) % 4), "-_", validate=True)
    except ValueError:
        content = b""
    if len(content) < 16 or len(content) % 8 or content[:8] != _compute_checksum(request, content[8:]):
        raise FieldError(
            "cursor", "must be the next_cursor of a request with the same scenario, source, user and recent"
        )
    if int.from_bytes(content[8:16], "little") < get_wall_time():
        raise FieldError("cursor", "has expired; request the first page again")
    return np.frombuffer(content, np.int64, offset=16).copy()
