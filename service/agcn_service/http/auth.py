"""Access control: API keys, or only local clients if no key is set."""

import hmac
import ipaddress
import os
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from agcn_service.http.errors import HttpError

# The environment variables that hold the keys.
API_KEY_VARIABLE = "AGCN_API_KEY"
READ_KEY_VARIABLE = "AGCN_READ_KEY"
EVENTS_KEY_VARIABLE = "AGCN_EVENTS_KEY"

# The other paths (probes, the docs and the console's static files) expose no data.
_PROTECTED_PREFIXES = ("/v1", "/metrics")
# The only paths that each restricted key allows. /metrics is included so that a scraper does not need the main key.
_ALLOWED_PATHS = {
    READ_KEY_VARIABLE: {"/v1/score", "/v1/rerank", "/v1/recommend", "/v1/triangles", "/metrics"},
    EVENTS_KEY_VARIABLE: {"/v1/events", "/v1/impressions"},
}

Headers = Mapping[bytes, bytes]


@lru_cache(64)
def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(64)
def _is_loopback_header(host_header: bytes) -> bool:
    try:
        return is_loopback(urlsplit("//" + host_header.decode("latin-1")).hostname or "")
    except ValueError:
        return False


class AccessPolicy:
    """The API keys of `environment`. `keys` maps each variable that is set and not blank to its key."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        self.keys: dict[str, bytes] = {}
        for variable in (API_KEY_VARIABLE, READ_KEY_VARIABLE, EVENTS_KEY_VARIABLE):
            if key := environment.get(variable, "").strip():
                self.keys[variable] = key.encode()

    def check_request(self, path: str, headers: Headers) -> None:
        """Check that a request with `headers` may access `path`.

        Raises:
            HttpError: 401 if the key is missing or unknown. 403 if the key does not allow `path`, or if no key is set
                and the request is not local.
        """
        if not path.startswith(_PROTECTED_PREFIXES):
            return
        if self.keys:
            self._check_key(path, headers)
        else:
            _check_local_client(headers)

    def check_operator_field(self, headers: Headers, field: str) -> None:
        """Raise a 403 `HttpError` for a restricted key. `field` is "explain" or "version"."""
        if self.keys and API_KEY_VARIABLE not in self._find_matching_variables(headers):
            effect = "shows other users' edges" if field == "explain" else "loads a model"
            raise HttpError(403, f"{field}: this {effect}, so it needs {API_KEY_VARIABLE}.", field=field)

    def _find_matching_variables(self, headers: Headers) -> list[str]:
        """Return the variables whose key equals the request's bearer token."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        variables = [variable for variable, key in self.keys.items() if hmac.compare_digest(key, token.strip())]
        return variables if scheme.lower() == b"bearer" else []

    def _check_key(self, path: str, headers: Headers) -> None:
        variables = self._find_matching_variables(headers)
        if not variables:
            raise HttpError(401, "Send a key, as `Authorization: Bearer KEY`.", headers={"WWW-Authenticate": "Bearer"})
        if not any(variable == API_KEY_VARIABLE or path in _ALLOWED_PATHS[variable] for variable in variables):
            raise HttpError(403, f"This needs {API_KEY_VARIABLE}, and the key that was sent is {variables[0]}.")


def _check_local_client(headers: Headers) -> None:
    """Reject DNS rebinding by the `Host` header, and a web page's cross-origin request to 127.0.0.1 by `Origin`."""
    host = headers.get(b"host", b"localhost")
    if not _is_loopback_header(host):
        raise HttpError(403, f"Without {API_KEY_VARIABLE}, the Host header must be localhost or a loopback address.")
    origin = headers.get(b"origin")
    if origin is not None and origin.partition(b"://")[2] != host:
        raise HttpError(403, f"Without {API_KEY_VARIABLE}, the service rejects cross-origin requests.")
