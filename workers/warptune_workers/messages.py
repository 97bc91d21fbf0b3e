"""What passes between a process and its child, and how it is written as JSON."""

from __future__ import annotations

import base64
import json
import pkgutil
from typing import Any

from pydantic import BaseModel, ConfigDict

_BYTES_TAG, _MESSAGE_TAG = "$base64", "$message"


class Message(BaseModel):
    """A typed value that crosses to or from a child, and is validated on arrival."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


def encode(value: object) -> bytes:
    """JSON values, bytes and messages, nested in any way."""
    return json.dumps(value, default=_tagged).encode()


def decode(data: bytes) -> Any:
    return json.loads(data, object_hook=_untagged)


def _tagged(value: object) -> dict[str, str]:
    if isinstance(value, bytes):
        return {_BYTES_TAG: base64.b64encode(value).decode()}
    if isinstance(value, Message):
        name = f"{type(value).__module__}:{type(value).__qualname__}"
        return {_MESSAGE_TAG: name, "json": value.model_dump_json()}
    raise TypeError(f"only JSON values, bytes and messages cross to a child, not {type(value)}")


def _untagged(fields: dict[str, Any]) -> object:
    if _BYTES_TAG in fields:
        return base64.b64decode(fields[_BYTES_TAG])
    if _MESSAGE_TAG in fields:
        return pkgutil.resolve_name(fields[_MESSAGE_TAG]).model_validate_json(fields["json"])
    return fields
