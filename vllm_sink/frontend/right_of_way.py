"""Lets short requests overtake long ones in the API server.

A turn of a million tokens holds the interpreter in a few stages of tens of milliseconds each. Long requests
pass those stages one at a time and oldest first, and wait briefly for a short one that has just arrived.
"""

import asyncio
import functools
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

# Enough for a short request to reach the engine, and the longest that short ones can hold up a stage.
HEAD_START_SECONDS = 0.015
# Lets the event loop read its sockets and deliver other streams' tokens.
PAUSE_SECONDS = 0.001
# Beside a rendering thread, the event loop waits this long after each system call. Python's default is 5 ms.
THREAD_SWITCH_SECONDS = 0.0005

# When the request of this task arrived, if it is a long one.
_arrival: ContextVar[float | None] = ContextVar("arrival", default=None)


class _Crossing:
    def __init__(self) -> None:
        self.closed_until = 0.0
        self._waiting: dict[asyncio.Event, float] = {}

    @asynccontextmanager
    async def enter(self, arrival: float) -> AsyncIterator[None]:
        turn = asyncio.Event()
        self._waiting[turn] = arrival
        try:
            self._call_next()
            await turn.wait()
            await asyncio.sleep(PAUSE_SECONDS)
            await asyncio.sleep(self.closed_until - time.monotonic())
            yield
        finally:
            del self._waiting[turn]
            self._call_next()

    def _call_next(self) -> None:
        if self._waiting and not any(turn.is_set() for turn in self._waiting):
            min(self._waiting, key=self._waiting.__getitem__).set()


@functools.lru_cache(maxsize=16)
def _crossing_of(loop: asyncio.AbstractEventLoop) -> _Crossing:
    return _Crossing()


def announce(is_long: bool) -> None:
    """Call in a request's task as it arrives."""
    now = time.monotonic()
    _arrival.set(now if is_long else None)
    if is_long:
        sys.setswitchinterval(THREAD_SWITCH_SECONDS)
    else:
        _crossing_of(asyncio.get_running_loop()).closed_until = now + HEAD_START_SECONDS


@asynccontextmanager
async def long_stage() -> AsyncIterator[None]:
    """For work that only computes: a wait inside it would hold up every long request."""
    if (arrival := _arrival.get()) is None:
        yield
    else:
        async with _crossing_of(asyncio.get_running_loop()).enter(arrival):
            yield


async def give_way() -> None:
    """Call before a stage that runs on the event loop."""
    async with long_stage():
        pass
