"""The URL of one node, whose id may be any string."""

from urllib.parse import unquote_to_bytes

from fastapi import Request
from starlette.convertors import PathConvertor, register_url_convertor

from agcn_core.errors import FieldError

NODE_PATH = "/v1/nodes/{type}/{id:node_id}"


class _NodeIdConvertor(PathConvertor):
    """Matches any string. Starlette's `path` fails on an inner newline, and drops a trailing one."""

    regex = "(?s:.*)"


register_url_convertor("node_id", _NodeIdConvertor())


def validate_path_encoding(request: Request) -> None:
    """Raise FieldError if the path is not UTF-8."""
    try:  # The server decodes invalid bytes as U+FFFD, which would identify a different node.
        unquote_to_bytes(request.scope["raw_path"]).decode()
    except UnicodeDecodeError:
        raise FieldError("id", "must be percent-encoded UTF-8") from None
