"""Being told to stop: by a signal, or by the death of the process that started this one."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
POLL_SECONDS = 0.25
REPEAT_SECONDS = 10


@contextmanager
def handling_stops(handler: Callable[[int], object]) -> Iterator[None]:
    before = {stop: signal.signal(stop, lambda number, _: handler(number)) for stop in STOPS}
    try:
        yield
    finally:
        for stop, previous in before.items():
            signal.signal(stop, previous)


def ignore_stops(_worker: int) -> None:
    """Let a loader's worker outlast a signal to its group, until its rank has saved."""
    for stop in STOPS:
        signal.signal(stop, signal.SIG_IGN)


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
