"""Signals that ask a run to stop, and a user's code that doesn't come back."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from src.errors import Stopped

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGINT", "SIGHUP")]
GRACE_SECONDS = 5  # how long a call of the user's code may run before a signal interrupts the call
SIGNAL_STATUS = 128  # the exit status is this plus the signal's number, as in a shell
LONG_SECONDS = 60  # a call of the user's code that runs longer may be hanging
LONG_FACTOR = 5  # a call is very long only if it also takes this many times as long as any earlier call


@functools.cache
def give_children_default_handlers() -> None:
    """Makes a forked child, as in a reward's multiprocessing.Pool, die of SIGTERM as usual.

    Python drops a signal that reaches a child during the fork, so signals are blocked until the fork is over.
    """

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def in_child() -> None:
        for number in STOP_SIGNALS:
            handler_owner = getattr(signal.getsignal(number), "__self__", None)
            if isinstance(handler_owner, StopRequests):
                signal.signal(number, signal.SIG_DFL)
        unblock()

    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, STOP_SIGNALS)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


class StopRequests:
    """Notes a signal, for the run to act on at a step's end. A long call of the user's code is stopped at once."""

    def __init__(self, save: Callable[[], bool]) -> None:
        """`save` saves the finished steps without the other processes, and returns whether it succeeded."""
        self.save = save
        self.saving = threading.Lock()
        self.number = 0  # of the signal that has come, or 0
        self.is_reminder = False  # whether the next signal is a repeat sent by `watch`, and so no second Ctrl-C
        self.call_started: float | None = None  # None unless the user's code is running
        self.longest_call = 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handles the stop signals inside the block, and then restores the earlier handlers."""
        give_children_default_handlers()
        with contextlib.ExitStack() as handlers:
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    previous = signal.signal(number, self.handle)
                    handlers.callback(signal.signal, number, previous)
            yield

    def handle(self, number: int, _: FrameType | None) -> None:
        """Notes the signal. Saves and exits at once if a call of the user's code has run for over GRACE_SECONDS.

        A second Ctrl-C always exits at once, and tries to save first only if the user's code is running.
        """
        is_repeated = number == self.number and not self.is_reminder
        is_second_interrupt = is_repeated and number == signal.SIGINT
        self.is_reminder = False
        self.number = number
        started = self.call_started
        if started and (is_second_interrupt or time.monotonic() - started > GRACE_SECONDS):
            self.call_started = None  # so that a further signal doesn't start a save inside this one
            is_saved = self.save_once()
            self.call_started = started
            if is_saved:
                print("Stopped inside a reward function or tool. The steps before are saved. The same command resumes.")
                raise Stopped(SIGNAL_STATUS + number)
        if is_second_interrupt:
            raise KeyboardInterrupt

    def save_once(self) -> bool:
        """Saves under a lock, since the signal handler and the watchdog's thread may save at the same time."""
        with self.saving:
            return self.save()

    @contextlib.contextmanager
    def watching(self, label: str) -> Iterator[None]:
        """Runs a watchdog beside a call of the user's code.

        The call stays in the main thread, since answer checkers time out with `signal.alarm`, and Python lets only
        that thread set a signal's handler.
        """
        started = time.monotonic()
        has_returned = threading.Event()
        watchdog = threading.Thread(target=self.watch, args=(label, started, has_returned), daemon=True)
        self.call_started = started
        watchdog.start()
        try:
            yield
        finally:
            self.call_started = None
            has_returned.set()
            watchdog.join()  # the watchdog may be saving, and the weights must not change meanwhile
            self.longest_call = max(self.longest_call, time.monotonic() - started)

    def watch(self, label: str, started: float, has_returned: threading.Event) -> None:
        """The watchdog's thread, which saves and warns if the call takes very long.

        `handle` only notes a signal that comes early in the call. The watchdog sends that signal again once
        GRACE_SECONDS have passed, so that `handle` then saves and exits.
        """
        patience = max(LONG_SECONDS, LONG_FACTOR * self.longest_call)
        while not has_returned.wait(GRACE_SECONDS):
            seconds = time.monotonic() - started
            if self.number and self.call_started:
                self.is_reminder = True
                signal.pthread_kill(threading.main_thread().ident or 0, self.number)
            elif seconds > patience:
                patience *= LONG_FACTOR
                saved = " The steps before are saved." if self.save_once() else ""
                print(f"{label} has been running for {seconds:.0f} seconds, and may hang.{saved}", flush=True)
