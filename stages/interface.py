"""What `import stagewise` asks of a copy of stages/, which may be a project's, of another release.

So these names and their arguments stay as they are.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from stages import console


@contextmanager
def silently(listener: Callable[[str], object], error: type[Exception]) -> Iterator[None]:
    """Give every message to `listener`, and raise a user's mistake as `error`."""
    before, console.listener = console.listener, listener
    console.working_on(None)
    try:
        with _in_float32() if "torch" in sys.modules else nullcontext():
            yield
    except Exception as cause:
        if not (message := console.as_message(cause)):
            raise
        raise error(message) from None
    finally:
        console.listener = before


def task_of(path: Path) -> str:
    from stages.engine.outputs.model_file import read_model_file

    return read_model_file(path)["task"]


def load(path: Path, device: str) -> tuple[Any, Callable[[Sequence[Any], Mapping[str, Any]], Any]]:
    """Return a model's network, and what answers the arguments of `predict`."""
    from inspect import signature

    from stages.engine.distributed.runtime import named_device
    from stages.engine.outputs.model_file import load_model

    chosen, trained = named_device(device), load_model(path)

    def answer(data: Sequence[Any], options: Mapping[str, Any]) -> Any:
        with console.explaining("predict", "cannot take these arguments", TypeError):
            signature(trained.task.answer).bind(trained.model, *data, **options)
        with trained.ready(chosen):
            return trained.task.answer(trained.model, *data, **options)

    return trained.model.to(chosen).eval(), answer


def find(data: Sequence[Any], options: Mapping[str, Any]) -> Any:
    from stages.xpoint.commands import arrays, search
    from stages.xpoint.project import FindFlags

    return arrays.tabulated(search.find, FindFlags, data, options)


def track(data: Sequence[Any], options: Mapping[str, Any]) -> Any:
    from stages.xpoint.commands import arrays, track
    from stages.xpoint.project import TrackFlags

    return arrays.tabulated(track.track, TrackFlags, data, options)


def read_runs(paths: Any, options: Mapping[str, Any]) -> Any:
    from stages.xpoint.commands import arrays

    return arrays.read_runs(paths, options)


@contextmanager
def _in_float32() -> Iterator[None]:
    """Make tensors as a stage does, whatever dtype the caller has made torch's default."""
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
