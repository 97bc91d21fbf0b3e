"""Caps the threads of stored CPU bundles whose code has a fixed `num_threads`.

Only OpenMP's thread limit overrides that clause. `GOMP_teams` is how GCC's runtime sets the limit,
and it does so for the calling thread alone.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from warptune.internal.plan import Plan

P = ParamSpec("P")
R = TypeVar("R")


def has_fixed_threads(library: ctypes.CDLL, plan: Plan) -> bool:
    """A launch that settles its threads at the call also has an entry for a host's pool."""
    threaded = (launch.kernel for launch in plan.launches if launch.threads > 1)
    is_fixed = any(not hasattr(library, f"{kernel}_on") for kernel in threaded)
    return is_fixed and hasattr(library, "GOMP_teams")


def capped(library: ctypes.CDLL, run: Callable[P, R]) -> Callable[P, R]:
    """`run`, on no more threads than OpenMP's settings and the affinity mask allow at the call."""

    def call(*arguments: P.args, **named: P.kwargs) -> R:
        limit = library.omp_get_thread_limit()
        allowed = min(limit, library.omp_get_max_threads(), library.omp_get_num_procs())
        try:
            library.GOMP_teams(0, allowed)
            return run(*arguments, **named)
        finally:
            library.GOMP_teams(0, limit)

    return call
