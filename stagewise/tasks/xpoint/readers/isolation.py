"""Calling a library in a process of its own, if a damaged file can make it crash."""

import faulthandler
import multiprocessing
import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

COLOURS = re.compile(r"\x1b\[[\d;]*m")


@contextmanager
def isolated(make: Callable[[], object]) -> Iterator[Callable[..., Any]]:
    """Make an object in a forked process, and give what calls its methods by their names.

    Any failure there is a ChildProcessError. What the library prints is dropped.
    """
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(make, theirs, ours), daemon=True)
    child.start()
    theirs.close()

    def call(method: str, *arguments: object) -> Any:
        try:
            ours.send((method, arguments))
            failure, result = ours.recv()
        except (EOFError, ConnectionError):
            failure = "the library crashed on it"
        if failure:
            raise ChildProcessError(failure)
        return result

    try:
        yield call
    finally:
        child.kill()
        child.join()
        ours.close()


def _serve(make: Callable[[], object], requests: Connection, other_end: Connection) -> None:
    other_end.close()  # so that this one sees the parent go
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    served = None
    with suppress(EOFError):
        while True:
            method, arguments = requests.recv()
            try:
                served = served or make()
                requests.send((None, getattr(served, method)(*arguments)))
            except Exception as error:
                requests.send((" ".join(COLOURS.sub("", str(error)).split()) or repr(error), None))
