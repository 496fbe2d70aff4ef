"""Ending every rank within seconds of one's failure.

A rank that waits for a dead peer through NCCL hears nothing, runs no signal handler, and cannot
take its process group down. So each has a thread that keeps in touch with the others.
"""

import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch
from torch import distributed

from stagewise.core import console

LOST_PEER = 69  # the exit status of a rank whose peer has died
BEAT_SECONDS = 0.5
OWN_WAY_SECONDS = 3  # for a rank that is not stuck to end by itself


@contextmanager
def failing_together(patience: timedelta) -> Iterator[None]:
    """Tell this rank's failure and leave at once, or leave if another rank does."""
    done = threading.Event()
    try:
        group = distributed.new_group(timeout=patience, backend="gloo")
        heart = threading.Thread(target=_beat, args=(group, done), daemon=True)
        heart.start()
        yield
        done.set()
        heart.join()
    except BaseException as error:
        _leave(_told(error))


def _beat(group: distributed.ProcessGroup, done: threading.Event) -> None:
    finished = torch.zeros(1)
    try:
        while finished.item() < group.size():
            done.wait(BEAT_SECONDS)  # once it is done, the others set the pace
            distributed.all_reduce(finished.fill_(done.is_set()), group=group)
    except RuntimeError:
        if not done.wait(OWN_WAY_SECONDS):
            _leave(_lost_peer())


def _told(error: BaseException) -> int:
    """Print what ended this rank, and return its exit status."""
    lost = r"Connection (closed|reset)|Broken pipe|remote process"
    if isinstance(error, RuntimeError) and re.search(lost, str(error)):
        return _lost_peer()
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if message := console.as_message(error):
        console.tell_error(message)
        return 2
    with suppress(OSError):
        traceback.print_exception(error)
    return 1


def _lost_peer() -> int:
    console.say("error: another rank has stopped")
    return LOST_PEER


def _leave(status: int) -> NoReturn:
    """Skip Python's own ending, in which the process group would wait for the other ranks."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
