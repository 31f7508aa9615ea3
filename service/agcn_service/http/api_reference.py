"""Swagger UI at `/docs`, from the files of an installed package, so that it needs no other host."""

from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html

_FILES = files("fastapi_offline") / "static"

router = APIRouter(include_in_schema=False)


@router.get("/docs", name="docs")
async def get_page() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="agcn-serve: API reference",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="console/icon.svg",
    )


@router.get("/docs/swagger-ui-bundle.js", name="docs")
def get_script() -> Response:
    return Response((_FILES / "swagger-ui-bundle.js").read_bytes(), media_type="text/javascript")


@router.get("/docs/swagger-ui.css", name="docs")
def get_styles() -> Response:
    return Response((_FILES / "swagger-ui.css").read_bytes(), media_type="text/css")
