"""A spawned process that runs functions for its parent, can be killed, and never outlives it.

`multiprocessing` would import the parent's main module again and send live objects. Here a child
is a fresh interpreter, and only JSON passes between the two.
"""

from __future__ import annotations

import fcntl
import importlib
import logging
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from warptune.errors import WarptuneError
from warptune_workers.messages import decode, encode

_CALLS_PER_PROCESS = 2000
_POLL_S = 0.25
_LOG_TAIL_BYTES = 1500
_TRANSFER_S = 120  # for the next bytes of a message that has begun
_REAP_S = 5.0

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)

_parent: Connection | None = None
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class ChildError(WarptuneError):
    """A call failed. Unless a subclass says otherwise, the function raised and the child lives."""


class ChildDied(ChildError):
    """The child ended during a call."""


class ChildHung(ChildError):
    """The child overran a deadline, and was killed."""


class Interrupted(WarptuneError):
    """The owner shut the child down, or cancelled the call. That says nothing about the call."""


class Child:
    """Starts on the first call, and again after it has died. For one thread at a time."""

    def __init__(
        self, environment: Mapping[str, str] | None = None, shares_log: bool = False
    ) -> None:
        self._shares_log = shares_log
        self._environment = dict(environment or {})
        self._process: _Process | None = None
        self._closed = False

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.alive

    def call(
        self, function: Callable[..., _Result], *arguments: object, limit_s: float | None = None
    ) -> _Result:
        """Run a module-level function there, on JSON values, bytes and `Message`s.

        The child is killed after `limit_s` of silence, except within a `deadline` of its own.
        """
        _require_wanted()
        if not self.running:
            self.close()
        self._require_open()
        try:
            self._process = self._process or _Process(self._environment, self._shares_log)
            self._require_open()  # an interrupt may just have missed the new process
            request = [function.__module__, function.__name__, arguments]
            reply = self._process.exchange(request, limit_s)
        except BaseException:
            self.close()
            self._require_open()
            raise
        if "raised" in reply:
            raise ChildError(reply["raised"])
        returned: _Result = reply["returned"]
        return returned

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
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _TRANSFER_S, 0))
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

    def exchange(self, request: object, limit_s: float | None) -> dict[str, Any]:
        self.calls += 1
        try:
            self._channel.send_bytes(encode(request))
            deadline_s = None
            while True:
                self._await_message(deadline_s or limit_s)
                message: dict[str, Any] = decode(self._channel.recv_bytes())
                if "deadline" not in message:
                    return message
                _require_wanted()
                deadline_s = message["deadline"]
        except (EOFError, OSError, ValueError) as error:
            raise ChildDied(self._last_words()) from error

    def kill(self) -> None:
        if self._popen.returncode is None:  # once reaped, its number may be another's
            with suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)

    def close(self) -> None:
        self._reap()
        self._channel.close()
        self._log.close()
        os.close(self._lifeline)

    def _reap(self) -> int | None:
        """Kill it, and give its exit status. One that is stuck in a driver has none."""
        self.kill()
        try:
            return self._popen.wait(timeout=_REAP_S)
        except subprocess.TimeoutExpired:
            log.warning("process %d outlived SIGKILL, and is left behind", self._popen.pid)
            return None

    def _await_message(self, limit: float | None) -> None:
        # Counting polls, not the clock, forgives a machine that was suspended meanwhile.
        waited = 0.0
        while not self._channel.poll(_POLL_S):
            _require_wanted()
            waited += _POLL_S
            if limit is not None and waited >= limit:
                raise ChildHung(f"still running after {limit:.3g} s")

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout=2)
        if (code := self._reap()) is None:
            return "the process stopped answering, and could not be killed"
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES))
        return f"the process ended with {how}\n{tail.decode(errors='replace')}".strip()


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Once `event` is set, the block's calls kill the child that they wait for, and raise."""
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


def _require_wanted() -> None:
    if (event := _cancelled.get()) and event.is_set():
        raise Interrupted("the work was cancelled")


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """In a child: have the parent kill this process if the block takes longer. Does not nest."""
    if _parent:
        _parent.send_bytes(encode({"deadline": seconds}))
    try:
        yield
    finally:
        if _parent:
            _parent.send_bytes(encode({"deadline": None}))


def serve(channel: int, lifeline: int) -> None:
    """The child's main loop."""
    global _parent
    _end_with_parent(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(channel, False)
    _parent = Connection(channel)
    with suppress(EOFError):
        while True:
            module, name, arguments = decode(_parent.recv_bytes())
            try:
                function = getattr(importlib.import_module(module), name)
                reply = encode({"returned": function(*arguments)})
            except WarptuneError as error:
                reply = encode({"raised": str(error)})
            except Exception:
                reply = encode({"raised": traceback.format_exc()})
            _parent.send_bytes(reply)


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
