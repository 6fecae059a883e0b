"""Where users' code runs while the main thread decodes: one event loop, and threads for plain functions."""

import asyncio
import contextlib
import functools
import inspect
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from src.sequences import T

Call = tuple[Callable[[], Any], Future]


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop for all calls, since a user's clients and semaphores are bound to one loop."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # A task that raises either of these errors stops the loop. Once the loop runs again, the task's future
            # passes the error to the caller.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())


def run_call(function: Callable[[], Any], future: Future) -> None:
    """Calls the function unless the future was cancelled, and puts the result or the error in the future."""
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except StopIteration as error:  # asyncio can't pass this error on, and would leave the caller waiting
        future.set_exception(RuntimeError("StopIteration").with_traceback(error.__traceback__))
    except BaseException as error:
        future.set_exception(error)


def serve_calls(calls: queue.SimpleQueue[Call | None]) -> None:
    """Runs the queue's calls in their order, until the queue gives None."""
    for call in iter(calls.get, None):
        run_call(*call)
        del call  # while we wait for the next call, this reference could keep the Worker from being collected


class Worker:
    """A thread that runs calls in order. Unlike an executor, a Worker lets the process end while a call hangs."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        threading.Thread(target=serve_calls, args=(self.calls,), daemon=True).start()
        weakref.finalize(self, self.calls.put, None)

    async def call(self, function: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
        """Calls the function in the worker's thread. An async function's coroutine then runs in the event loop."""
        future: Future = Future()
        self.calls.put((functools.partial(function, *inputs, **named), future))
        result = await asyncio.wrap_future(future)
        if inspect.isawaitable(result):
            return await result
        return result
