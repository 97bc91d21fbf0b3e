"""Every CPU template, in the order of preference for a default schedule."""

from __future__ import annotations

from typing import Any

from warptune_compiler.templates.template import Template

TEMPLATES: tuple[type[Template[Any, Any]], ...] = ()
