"""stagewise from Python: the commands' own code, on what a notebook holds.

Mistakes raise `Error`. Nothing is printed: warnings are Python's, and notes go to the logger
`stagewise`. Only a model loads torch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, chain, islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

from stagewise._copies import Copy, Error, choose_copy
from stagewise._options import Finding, Reading, StrPath, Tracking

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from pandas import DataFrame
    from torch.nn import Module

    from stages.xpoint.field.frame import Frame, Run

    Field = ArrayLike | Mapping[Any, Any] | StrPath | Sequence[StrPath] | Frame | Sequence[Frame]

__all__ = ["Error", "Frames", "Model", "find", "load", "read_frames", "track"]

Error.__module__ = __name__


class Model:
    """A trained model, as `load` gives it. `module` is its network, in evaluation mode."""

    module: Module

    def __init__(self, path: Path, project: Path | None, device: str) -> None:
        self.path, self._copy = path.absolute(), choose_copy(project)
        self._arguments = self.path, project and project.absolute(), device
        with self._copy.running() as stages:
            self.task: str = stages.task_of(path)
        if project is None:
            self._copy = choose_copy(None, self.task)
        with self._copy.running(calls=2) as stages:
            self.module, self._answer = stages.load(path, str(device))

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
        with self._copy.running():
            return self._answer(data, _given(options))


class Frames(Sequence["Frame"]):
    """The frames of `read_frames`, each read when it is reached, which is fastest in order."""

    def __init__(self, copy: Copy, runs: Sequence[Run]) -> None:
        self._copy, self._runs = copy, runs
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
        with self._copy.running():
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
    copy = _for_fields()
    with copy.running() as stages:
        return Frames(copy, stages.read_runs(path, _given(options)))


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
    data, named = _field(bx, by=by, x=x, y=y, psi=psi, time=time, **options)
    with _for_fields().running() as stages:
        return stages.find(data, named)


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
    copy, file = (model._copy, model.path) if isinstance(model, Model) else (_for_fields(), model)
    if isinstance(model, Model) and model.task != "xpoint":
        raise Error(f"{file}: is a model of the {model.task} task, and not of X-points")
    data, named = _field(bx, by=by, x=x, y=y, psi=psi, time=time, model=file, **options)
    with copy.running() as stages:
        return stages.track(data, named)


def _for_fields() -> Copy:
    return _copy_at(choose_copy(None, "xpoint").root)


@cache
def _copy_at(root: Path) -> Copy:
    if not (root / "stages/xpoint").is_dir():
        raise Error(f"{root}: has no code for magnetic fields; install stagewise itself for that")
    return Copy(root)


def _field(first: Any, **others: Any) -> tuple[list[Any], dict[str, Any]]:
    """Tell bx from a first argument that is the whole field."""
    if first is None or hasattr(first, "shape") or others["by"] is not None:
        return [], _given({"bx": first, **others})
    return [first], _given(others)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: it for name, it in options.items() if it is not None}


def _path(given: object) -> Path:
    if not isinstance(given, str | PathLike):
        raise Error(f"expected a path, and got a {type(given).__name__}")
    return Path(given).expanduser()
