"""Awaiting transfers. Each event loop polls one descriptor, however many transfers it awaits."""

import asyncio
import itertools
import weakref

from ._native import Completion, Future, Notifier


class _Waiters:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = Notifier()
        self.tokens = itertools.count()
        self.sleeping: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.notifier.take():
            if (sleeper := self.sleeping.get(token)) is not None and not sleeper.done():
                sleeper.set_result(None)


_BY_LOOP: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = weakref.WeakKeyDictionary()


async def _wait(future: Future, until_reusable: bool) -> None:
    loop = asyncio.get_running_loop()
    if loop not in _BY_LOOP:
        _BY_LOOP[loop] = _Waiters(loop)
    waiters = _BY_LOOP[loop]
    token = next(waiters.tokens)
    subscription = future._subscribe(waiters.notifier, token, until_reusable)
    try:
        while not subscription.poll():
            waiters.sleeping[token] = loop.create_future()
            await waiters.sleeping[token]
    finally:
        waiters.sleeping.pop(token, None)


async def result(future: Future) -> Completion:
    await _wait(future, until_reusable=False)
    return future.result()


async def reusable(future: Future) -> None:
    await _wait(future, until_reusable=True)
    future.wait_reusable()
