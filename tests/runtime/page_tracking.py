"""Whether this system can tell which pages have been written."""

import pytest

from warptune.internal import written_pages


def require_page_tracking():
    try:
        written_pages._Tracker()
    except OSError as error:
        pytest.skip(f"needs Linux 6.7, with userfaultfd allowed: {error}")


def refuse_page_tracking(monkeypatch):
    """The system call then fails, as it does in a container that forbids it."""
    monkeypatch.setattr(written_pages, "_USERFAULTFD", -1)
    monkeypatch.setattr(written_pages, "_trackers", {})
