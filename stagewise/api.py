"""stagewise from Python: the commands' own code, on what a notebook holds.

Mistakes raise `Error`. Nothing is printed: warnings are Python's, and notes go to the logger
`stagewise`. Only a model loads torch.
"""

from __future__ import annotations

import logging
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from inspect import signature
from itertools import accumulate, chain, islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from stagewise.core import console
from stagewise.core.project import ProjectCode, named_project, using_code

StrPath = str | PathLike[str]

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from pandas import DataFrame
    from torch.nn import Module

    from stagewise.tasks.xpoint.field.frame import Frame, Run

    Field = ArrayLike | Mapping[Any, Any] | StrPath | Sequence[StrPath] | Frame | Sequence[Frame]

FLAG = re.compile(r"(?<![^\s(])--([a-z]+(?:-[a-z]+)*)")

_lock = threading.RLock()  # as a call changes torch's settings, and where messages go


class Error(Exception):
    """A mistake in the data, a file or an argument. The message names the cause and the way out."""

    __module__ = "stagewise"


class Reading(TypedDict, total=False):
    """The commands' flags as keyword arguments, for type checkers and editors."""

    pattern: str
    frames: str | int
    periodic: Literal["auto", "xy", "x", "y", "none"]
    names: str | Mapping[str, str]
    plane: Literal["auto", "xy", "xz", "yz", "rz"]
    order: Literal["auto", "xy", "yx", "xz", "zx", "yz", "zy", "rz", "zr"]
    staggered: bool
    ghosts: int
    sample: str | Sequence[str]
    subcells: int
    basis: Literal["serendipity", "tensor"]
    poly_order: int


class Finding(Reading, total=False):
    denoise: Literal["auto"] | float
    min_depth: float
    plot: StrPath


class Tracking(Finding, total=False):
    device: str
    threshold: float
    movie: StrPath


class Model:
    """A trained model, as `load` gives it. `module` is its network, in evaluation mode."""

    module: Module

    def __init__(self, path: Path, project: Path | None, device: str) -> None:
        from stagewise.training.devices import named_device
        from stagewise.training.model_file import load_model

        self.path = path.absolute()
        self._arguments = self.path, project and project.absolute(), device
        with _quietly(calls=2):
            self._code = ProjectCode(named_project(project), fresh=bool(project))
            self._device = named_device(str(device))
            with using_code(self._code):
                self._trained = load_model(path)
        self.task, self.module = self._trained.task_name, self._trained.model
        self.module.to(self._device).eval()

    def __repr__(self) -> str:
        return f"<stagewise.Model of the {self.task} task, from {self.path}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Have a copy, as in another process, load the file again."""
        return Model, self._arguments

    def predict(self, *data: Any, **options: Any) -> Any:
        """Apply the model as `stagewise predict` does. Its flags are keyword arguments here.

        A field, given as to `find`, yields a DataFrame of points. A table's DataFrame comes back
        with the predictions added. Texts yield a DataFrame of tags, and the positions [step,
        particle, axis] of particles a longer such array. A picture, as an array or a path, yields
        its mask as an array.
        """
        answer, options = self._trained.task.answer, _given(options)
        with _quietly(), self._trained.ready(self._device):
            with console.explaining("predict", "cannot take these arguments", TypeError):
                signature(answer).bind(self.module, *data, **options)
            return answer(self.module, *data, **options)


class Frames(Sequence["Frame"]):
    """The frames of `read_frames`, each read when it is reached, which is fastest in order."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._place, self._reading = 0, self._all()

    @property
    def runs(self) -> list[Run]:
        """The simulations, each with its `name`, its `count` of frames, and `frames()`."""
        ends = accumulate(run.count for run in self._runs)
        return [
            replace(run, frames=partial(map, self.__getitem__, range(end - run.count, end)))
            for run, end in zip(self._runs, ends, strict=True)
        ]

    def __len__(self) -> int:
        return sum(run.count for run in self._runs)

    def __repr__(self) -> str:
        return f"<stagewise.Frames: {len(self)} of {', '.join(run.name for run in self._runs)}>"

    @overload
    def __getitem__(self, index: int) -> Frame: ...
    @overload
    def __getitem__(self, index: slice) -> list[Frame]: ...
    def __getitem__(self, index: int | slice) -> Frame | list[Frame]:
        if isinstance(places := range(len(self))[index], range):
            frames = {place: self[place] for place in sorted(places)}
            return [frames[place] for place in places]
        if places < self._place:
            self._place, self._reading = 0, self._all()
        skipped, self._place = places - self._place, len(self)  # after an error, start again
        with _quietly():
            frame = next(islice(self._reading, skipped, None))
        self._place = places + 1
        return frame

    def _all(self) -> Iterator[Frame]:
        return chain.from_iterable(run.frames() for run in self._runs)


def load(path: StrPath, *, project: StrPath | None = None, device: str = "auto") -> Model:
    """Load a model file. With `project`, the root of a project, that project's code runs it."""
    return Model(_path(path), None if project is None else _path(project), device)


def read_frames(path: StrPath | Sequence[StrPath], **options: Unpack[Reading]) -> Frames:
    """Open files or folders. A frame has bx, by, psi and jz, indexed [x, y], and x, y and time."""
    from stagewise.tasks.xpoint.commands.arrays import read_runs

    with _quietly():
        return Frames(read_runs(path, _given(options)))


def find(
    bx: Field | None = None,
    by: ArrayLike | None = None,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    psi: ArrayLike | None = None,
    time: ArrayLike | None = None,
    **options: Unpack[Finding],
) -> DataFrame:
    """List the X- and O-points of bx and by, or of psi, with the columns of `stagewise find`.

    The first argument may also be all of the field: an xarray Dataset, a mapping of arrays, a
    path, or what `read_frames` gave. Arrays may be stacks, indexed [time, x, y].
    """
    from stagewise.tasks.xpoint.commands import arrays, search
    from stagewise.tasks.xpoint.commands.flags import FindFlags

    data, named = _field(bx, by=by, x=x, y=y, psi=psi, time=time, **options)
    with _quietly():
        return arrays.as_dataframe(search.find, FindFlags, data, named)


def track(
    bx: Field | None = None,
    by: ArrayLike | None = None,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    psi: ArrayLike | None = None,
    time: ArrayLike | None = None,
    model: Model | StrPath | None = None,
    **options: Unpack[Tracking],
) -> DataFrame:
    """Follow the points of frames given as to `find`, with the columns of `stagewise track`."""
    from stagewise.tasks.xpoint.commands import arrays, track
    from stagewise.tasks.xpoint.commands.flags import TrackFlags

    file = model.path if isinstance(model, Model) else model
    if isinstance(model, Model) and model.task != "xpoint":
        raise Error(f"{file}: is a model of the {model.task} task, and not of X-points")
    data, named = _field(bx, by=by, x=x, y=y, psi=psi, time=time, model=file, **options)
    with _quietly(), using_code(model._code) if isinstance(model, Model) else nullcontext():
        return arrays.as_dataframe(track.track, TrackFlags, data, named)


@contextmanager
def _quietly(calls: int = 1) -> Iterator[None]:
    """Raise a user's mistake as `Error`, and its warnings as Python's, `calls` calls up."""
    heard: list[str] = []
    with _lock, _in_float32() if "torch" in sys.modules else nullcontext():
        before, console.listener = console.listener, heard.append
        console.working_on(None)
        try:
            yield
        except Exception as cause:
            if not (message := console.as_message(cause)):
                raise
            raise Error(_as_keywords(message)) from None
        finally:
            console.listener = before
    for message in map(_as_keywords, heard):
        if message.startswith("warning: "):
            warnings.warn(message.removeprefix("warning: "), stacklevel=3 + calls)
        else:
            logging.getLogger("stagewise").info(message)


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


def _as_keywords(message: str) -> str:
    return FLAG.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", message)


def _field(first: Any, **others: Any) -> tuple[list[Any], dict[str, Any]]:
    """Tell bx from a first argument that is the whole field."""
    if first is None or hasattr(first, "shape") or others["by"] is not None:
        return [], _given({"bx": first, **others})
    return [first], _given(others)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _path(given: object) -> Path:
    if not isinstance(given, str | PathLike):
        raise Error(f"expected a path, and got a {type(given).__name__}")
    return Path(given).expanduser()
