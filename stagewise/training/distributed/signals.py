"""Being told to stop: by a signal, or by the death of the process that started this one."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from stagewise.core.console import UNWINDING

STOPS = (*UNWINDING, signal.SIGINT)
POLL_SECONDS = 0.25
REPEAT_SECONDS = 10
PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


@contextmanager
def handling_stops(handler: Callable[[int], object]) -> Iterator[None]:
    before = {stop: signal.signal(stop, lambda number, _: handler(number)) for stop in STOPS}
    try:
        yield
    finally:
        for stop, previous in before.items():
            signal.signal(stop, previous)


def signal_when_orphaned(number: int) -> Callable[[], object] | None:
    """Return what a new process calls to get that signal when this one dies, on Linux."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(number))


def stop_with_dvc() -> None:
    """Stop when dvc dies, if it runs this stage. It may have put a shell in between."""
    if "DVC_STAGE" not in os.environ:
        return
    launched = "RANK" in os.environ or "SLURM_STEP_ID" in os.environ  # into a session of its own
    with suppress(psutil.Error, OSError):
        for ancestor in psutil.Process().parents():
            if not launched and os.getsid(ancestor.pid) != os.getsid(0):
                raise SystemExit(128 + signal.SIGTERM)  # adopted: dvc died while this was starting
            if not ancestor.name().endswith("sh"):
                stop_with(ancestor.pid)
                return


def stop_with(pid: int) -> None:
    """Get SIGTERM when that process ends: a killed dvc leaves its stage running."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_SECONDS)
        while True:  # Python drops an exit that a handler raises inside a destructor
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(REPEAT_SECONDS)

    threading.Thread(target=watch, daemon=True).start()
