"""Reads a request's body within limits, as JSON in any encoding and under any content type."""

from __future__ import annotations

import json

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warptune.api import MAX_ARCHIVE_BYTES
from warptune.errors import InputError
from warptune.internal.files import parse_json
from warptune.internal.http import IMPORT_PATH
from warptune_service.api.problems import problem

MAX_BODY_BYTES = 1 << 20
MAX_WORKER_BODY_BYTES = 64 << 20  # a worker sends bundles
MAX_NESTING = 16


class Bodies:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["method"] == "POST":
            limit, is_raw = _rules(scope["path"])
            try:
                if (body := await _read(Headers(scope=scope), receive, limit)) is None:
                    app = problem(413, f"is larger than {limit} bytes", "body")
                else:
                    receive = _replaying(body if is_raw or not body else _plain(body), receive)
                    others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
                    scope = {**scope, "headers": [*others, (b"content-type", b"application/json")]}
            except InputError as error:
                app = problem(422, error.cause, error.field)
        await app(scope, receive, send)


def _rules(path: str) -> tuple[int, bool]:
    """A route's limit, and whether it takes the bytes as they came."""
    if path == IMPORT_PATH:
        return MAX_ARCHIVE_BYTES, True
    if path.startswith("/internal/"):
        return MAX_WORKER_BODY_BYTES, True
    return MAX_BODY_BYTES, False


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _read(headers: Headers, receive: Receive, limit: int) -> bytes | None:
    if (stated := headers.get("content-length", "")).isdecimal() and int(stated) > limit:
        return None
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > limit:
            return None
        if not message.get("more_body"):
            return bytes(body)


def _plain(body: bytes) -> bytes:
    level = [data := parse_json(body, "body")]
    for _ in range(MAX_NESTING):
        holders = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        if not (level := [inner for holder in holders for inner in holder]):
            return json.dumps(data).encode()
    raise InputError("body", f"is nested more than {MAX_NESTING} deep")
