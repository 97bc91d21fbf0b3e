"""A spawned process that runs functions for its parent, can be killed, and never outlives it.

`multiprocessing` would import the parent's main module again and send live objects. Here a child
is a fresh interpreter, and only JSON passes between the two.
"""

from __future__ import annotations

import base64
import fcntl
import importlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from warptune.errors import WarptuneError

_CALLS_PER_PROCESS = 2000
_POLL_S = 0.25
_LOG_TAIL_BYTES = 1500
_BYTES_TAG = "$base64"

_parent: Connection | None = None


class ChildError(WarptuneError):
    """A call failed. Unless a subclass says otherwise, the function raised and the child lives."""


class ChildDied(ChildError):
    """The child ended during a call."""


class ChildHung(ChildError):
    """The child overran a deadline, and was killed."""


class Interrupted(WarptuneError):
    """The owner shut the child down. That says nothing about the call."""


class Child:
    """Starts on the first call, and again after it has died. For one thread at a time."""

    def __init__(
        self, environment: Mapping[str, str] | None = None, shares_log: bool = False
    ) -> None:
        self._shares_log = shares_log
        self._environment = dict(environment or {})
        self._process: _Process | None = None
        self._closed = False

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a module-level function there. Arguments and result are JSON values or bytes."""
        if self._process and not self._process.alive:
            self.close()
        self._require_open()
        try:
            self._process = self._process or _Process(self._environment, self._shares_log)
            self._require_open()  # an interrupt may just have missed the new process
            reply = self._process.exchange([function.__module__, function.__name__, arguments])
        except BaseException:
            self.close()
            self._require_open()
            raise
        if "raised" in reply:
            raise ChildError(reply["raised"])
        return reply["returned"]

    def renew_if_worn(self) -> None:
        """Compilers and drivers leak a little on every call, so no process serves for ever."""
        if self._process and self._process.calls >= _CALLS_PER_PROCESS:
            self.close()

    def close(self) -> None:
        """End the process. The next call gets a new one."""
        process, self._process = self._process, None
        if process:
            process.close()

    def interrupt(self) -> None:
        """From any thread: make the current call and all later ones raise `Interrupted`."""
        self._closed = True
        if process := self._process:
            process.kill()

    def _require_open(self) -> None:
        if self._closed:
            raise Interrupted("the worker is shutting down")


class _Process:
    def __init__(self, environment: Mapping[str, str], shares_log: bool) -> None:
        self.calls = 0
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._channel = Connection(ours.detach())
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        shared = (theirs.fileno(), lifeline)
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
        start = f"from {__name__} import serve; serve{shared}"
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-c", start],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=None if shares_log else self._log,
                pass_fds=shared,
                process_group=0,  # Ctrl-C is for the parent; a kill takes the child's compiler too
                env={**os.environ, "PYTHONPATH": path, **environment},
            )
        finally:
            theirs.close()
            os.close(lifeline)

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    def exchange(self, request: object) -> dict[str, Any]:
        self.calls += 1
        try:
            _send(self._channel, request)
            limit = None
            while True:
                self._await_message(limit)
                message: dict[str, Any] = _receive(self._channel)
                if "deadline" not in message:
                    return message
                limit = message["deadline"]
        except (EOFError, OSError, ValueError) as error:
            raise ChildDied(self._last_words()) from error

    def kill(self) -> None:
        if self._popen.returncode is None:  # once reaped, its number may be another's
            with suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._popen.wait()
        self._channel.close()
        self._log.close()
        os.close(self._lifeline)

    def _await_message(self, limit: float | None) -> None:
        # Counting polls, not the clock, forgives a machine that was suspended meanwhile.
        waited = 0.0
        while not self._channel.poll(_POLL_S):
            waited += _POLL_S
            if limit is not None and waited >= limit:
                raise ChildHung(f"still running after {limit:.3g} s")

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout=2)
        self.kill()
        code = self._popen.wait()
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES))
        return f"the process ended with {how}\n{tail.decode(errors='replace')}".strip()


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """In a child: have the parent kill this process if the block takes longer. Does not nest."""
    if _parent:
        _send(_parent, {"deadline": seconds})
    try:
        yield
    finally:
        if _parent:
            _send(_parent, {"deadline": None})


def serve(channel: int, lifeline: int) -> None:
    """The child's main loop."""
    global _parent
    _end_with_parent(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(channel, False)
    _parent = Connection(channel)
    with suppress(EOFError):
        while True:
            module, name, arguments = _receive(_parent)
            try:
                function = getattr(importlib.import_module(module), name)
                _send(_parent, {"returned": function(*arguments)})
            except WarptuneError as error:
                _send(_parent, {"raised": str(error)})
            except Exception:
                _send(_parent, {"raised": traceback.format_exc()})


def _end_with_parent(lifeline: int) -> None:
    """Have Linux kill this process group when the parent's end of the pipe closes.

    That needs no Python to run, so it works while a kernel hangs. PR_SET_PDEATHSIG would fire
    when the thread that started us ends, and would spare a running compiler.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        sys.exit("the parent ended while this process was starting")


def _send(channel: Connection, message: object) -> None:
    channel.send_bytes(json.dumps(message, default=_encode).encode())


def _receive(channel: Connection) -> Any:
    return json.loads(channel.recv_bytes(), object_hook=_decode)


def _encode(value: object) -> dict[str, str]:
    if not isinstance(value, bytes):
        raise TypeError(f"only JSON values and bytes cross to another process, not {type(value)}")
    return {_BYTES_TAG: base64.b64encode(value).decode()}


def _decode(fields: dict[str, Any]) -> object:
    return base64.b64decode(fields[_BYTES_TAG]) if _BYTES_TAG in fields else fields
