"""Mapping a stream on all cores, in order and in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from stages.console import UserError

A = TypeVar("A")
B = TypeVar("B")
_work: Callable[[Any], Any]  # in a worker


def cores() -> int:
    """Those that this process may use, as taskset or SLURM leave them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(work: Callable[[A], B], items: Iterable[A]) -> Generator[B, None, None]:
    """Workers are forked, so `work` may hold much: only items and results are pickled."""
    items = iter(items)
    first = list(islice(items, cores()))
    if len(first) < 2:
        yield from map(work, chain(first, items))
        return
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (work,))
    waiting: deque[Future[B]] = deque()
    try:
        for item in chain(first, items):
            waiting.append(pool.submit(_call, item))
            if len(waiting) > 2 * len(first):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise UserError("a worker process was killed, perhaps for want of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _call(item: Any) -> Any:
    return _work(item)


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
