"""Puts the routes, the guards and the dashboard together."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from anyio import CapacityLimiter
from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from warptune import __version__
from warptune.api import Problem
from warptune_service.api import internal, records, status, tuning
from warptune_service.api.access import Access, Tokens, role_for
from warptune_service.api.bodies import Bodies
from warptune_service.api.problems import MEDIA_TYPE, explain_errors
from warptune_service.health import Health
from warptune_service.tuning_service import TuningService

_DASHBOARD = Path(__file__).parents[1] / "dashboard"
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


class _Assets(StaticFiles):
    """The dashboard's files. Browsers revalidate them, so an upgrade leaves no stale script."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


def create_app(service: TuningService, tokens: Tokens) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from a CDN.
    app = FastAPI(title="warptune", version=__version__, docs_url=None, redoc_url=None)
    app.state.service, app.state.tokens = service, tokens
    app.state.health = Health(service.database)
    # More would only contend for the interpreter, and leave none of it for lookups.
    app.state.for_workers = CapacityLimiter(3)
    for module in (internal, records, tuning, status):
        app.include_router(module.router)
    app.add_api_route("/", _dashboard, include_in_schema=False)
    app.mount("/assets", _Assets(directory=_DASHBOARD))
    explain_errors(app)
    app.add_middleware(Bodies)
    app.add_middleware(Access, tokens=tokens)
    app.openapi = cache(lambda: _document(app))  # type: ignore[method-assign]
    return app


def _dashboard() -> FileResponse:
    return FileResponse(_DASHBOARD / "index.html", headers=_PAGE_HEADERS)


def _document(app: FastAPI) -> dict[str, Any]:
    """OpenAPI, with our errors and tokens in the place of FastAPI's."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    schemas = document["components"]["schemas"]
    schemas["Problem"] = Problem.model_json_schema()
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    failure = {
        "description": "A problem",
        "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": failure, "503": failure}
            if role_for(method.upper(), path):
                operation["security"] = [{"token": []}, {}]
    return document
