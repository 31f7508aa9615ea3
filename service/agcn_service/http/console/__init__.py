"""The console at `/`: static files that hold no data. The page calls the API as any client does."""

from importlib.resources import files

from fastapi import APIRouter, Response

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

router = APIRouter(include_in_schema=False)


def _add_file_route(file_name: str, media_type: str) -> None:
    content = files(__name__).joinpath(file_name).read_bytes()

    @router.get("/" if file_name == "index.html" else f"/console/{file_name}", name="console")
    async def get_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)


for _file in files(__name__).iterdir():
    if _media_type := _MEDIA_TYPES.get(_file.name.rpartition(".")[2]):
        _add_file_route(_file.name, _media_type)
