"""Logging for the long-running commands."""

from __future__ import annotations

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("warptune_service", "warptune_workers"):
        logging.getLogger(package).setLevel(logging.INFO)
