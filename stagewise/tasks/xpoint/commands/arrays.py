"""The commands as Python calls them: from arrays, frames or paths to a DataFrame."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, explaining, refuse_flags
from stagewise.core.flags import parse_options
from stagewise.tasks.xpoint.commands.output import Out
from stagewise.tasks.xpoint.field.frame import Frame, Run
from stagewise.tasks.xpoint.ingest.runs import open_runs, run_in_memory
from stagewise.tasks.xpoint.readers.contents import (
    Axis,
    Contents,
    Index,
    LazyArray,
    in_memory,
    roles_of,
)
from stagewise.tasks.xpoint.readers.options import Reading

F = TypeVar("F", bound=Reading)

ARRAYS = "bx", "by", "x", "y", "psi", "time"  # the first four may be given by position
NAME = "arrays"  # in messages, and in the column `file`
DTYPES = dict.fromkeys(["file", "kind", "event", "event_with"], "str")
DTYPES |= {"frame": "int64", "track": "int64", "partner": "Int64"}


def tabulated(
    command: Callable[[Sequence[Run], Out, Path | None, F], None],
    kind: type[F],
    data: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """Run a command, and return its table. `options` has its flags, and may have named arrays."""
    import pandas as pd  # which the commands can do without

    tables = []

    def keep(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [[math.nan if it in ("", None) else it for it in row] for row in rows]
        table = pd.DataFrame(cells, columns=columns, dtype=object)
        tables.append(table.astype({name: DTYPES.get(name, "float64") for name in columns}))

    named = {name: options[name] for name in ARRAYS if name in options}
    given = {name: it for name, it in options.items() if name not in (*ARRAYS, "plot")}
    flags = parse_options(kind, given)
    with explaining("--plot", "takes a folder", TypeError):
        plot = Path(options["plot"]).expanduser() if "plot" in options else None
    command(_runs(data, named, flags), keep, plot, flags)
    return tables[0]


def read_runs(paths: Any, options: Mapping[str, Any]) -> list[Run]:
    if not (sources := _paths(paths)):
        raise UserError("give the path of a file or a folder, or a list of paths")
    return open_runs(sources, parse_options(Reading, options))


def _runs(data: Sequence[Any], named: dict[str, Any], options: Reading) -> Sequence[Run]:
    if len(data) == 1 and isinstance(data[0], tuple) and _are_arrays(data[0]):
        data = data[0]  # as in predict((bx, by))
    if len(data) == 1 and not _are_arrays(data) and (runs := _whole_runs(data[0], options)):
        refuse_flags(named, "files or frames, which have their own")
        return runs
    if len(data) == 1 and "by" not in named:
        arrays, roles = _by_name(data[0]), named
    elif len(data) > 4 or named.keys() & ARRAYS[: len(data)]:
        raise UserError("give bx, by, x and y in that order or by name, and each once")
    else:
        arrays, roles = {}, dict(zip(ARRAYS, data, strict=False)) | named
        roles = {role: it for role, it in roles.items() if it is not None}
        if len(roles.keys() & {"bx", "by"}) == 1 or not roles.keys() & {"bx", "psi"}:
            raise UserError("a field needs both bx and by, or psi")
    fields = {role: role for role in roles if role in ("bx", "by", "psi")}
    options = options.model_copy(update={"names": options.names | fields})
    return [run_in_memory(NAME, contents_of(arrays | roles), options)]


def _whole_runs(given: Any, options: Reading) -> Sequence[Run]:
    """Open paths, or take the frames that `read_frames` gave. Anything else has no runs."""
    if sources := _paths(given):
        return open_runs(sources, options)
    frames = given if isinstance(given, list | tuple) else [given]
    are_frames = frames and all(type(it).__name__ == "Frame" for it in frames)  # of any copy
    if not are_frames and type(given).__name__ != "Frames":
        return ()
    unused = options.model_fields_set & Reading.model_fields.keys() - {"sample"}
    refuse_flags(unused, "frames, which are read already; give it to read_frames")
    runs = [Run("frames", len(frames), partial(iter, frames))] if are_frames else given.runs
    return [Run(it.name, it.count, partial(_sampling, it, options.sample)) for it in runs]


def _sampling(run: Run, names: Sequence[str]) -> Iterator[Frame]:
    for frame in run.frames():
        for name in (name for name in names if name not in frame.samples):
            raise UserError(f"{frame.file}: was read without {name}; give read_frames --sample too")
        yield replace(frame, samples={name: frame.samples[name] for name in names})


def _paths(given: Any) -> list[Path]:
    items = given if isinstance(given, list | tuple) else [given]
    are_paths = all(isinstance(it, str | os.PathLike) for it in items)
    return [Path(it).expanduser() for it in items] if are_paths else []


def _are_arrays(items: Sequence[Any]) -> bool:
    return all(hasattr(it, "shape") for it in items)


def _by_name(given: Any) -> dict[str, Any]:
    """Take a Dataset or a mapping by its names. One array is ψ or B, as in an npy file."""
    if isinstance(given, Mapping):
        return {str(name): it for name, it in given.items()}
    if isinstance(name := getattr(given, "name", None), str) and roles_of(name):
        return {name: given}
    given = given if hasattr(given, "shape") else plain_array("the field", given)
    shape = given.shape
    return {"B" if len(shape) == 3 and {2, 3} & {*shape[::2]} else "psi": given}


def contents_of(arrays: Mapping[str, Any]) -> Contents:
    """Take arrays by name. A DataArray brings its coordinates, unless they are given beside it."""
    brought = {str(n): it for one in arrays.values() for n, it in _coordinates(one).items()}
    replaced = {name: plain_array(name, it) for name, it in arrays.items() if name in brought}
    stored = {name: _stored(name, it, replaced) for name, it in (brought | {**arrays}).items()}
    return Contents("in memory", {None: lambda: stored}, is_indexed_xy=True)


def _coordinates(array: Any) -> Mapping[Any, Any]:
    return getattr(array, "coords", {})


def _stored(name: str, array: Any, replaced: Mapping[str, NDArray[Any]]) -> LazyArray:
    if not hasattr(array, "dims"):
        return in_memory(plain_array(name, array))
    own = {it: plain_array(it, array.coords[it]) for it in array.dims if it in _coordinates(array)}
    axes = [Axis(str(it), replaced.get(it, own.get(it))) for it in array.dims]
    if array.ndim < 2:
        return in_memory(plain_array(name, array), axes)

    def read(index: Index) -> NDArray[Any]:
        """Read one frame of what may lie on disk. xarray has NaN where a file has no value."""
        values = np.asarray(array[index])
        absent = values.dtype.kind == "f" and np.isnan(values)
        return np.ma.array(values, mask=absent) if np.any(absent) else values

    return LazyArray(array.shape, read, lambda: axes, array.dtype.kind in "fiu")


def plain_array(name: str, array: Any) -> NDArray[Any]:
    """Make a numpy array, with dates and durations in seconds."""
    with explaining(name, "is no array", TypeError, ValueError, RuntimeError):
        values = array if np.ma.isMaskedArray(array) else np.asarray(array)
    if values.dtype.kind == "M":
        values = np.asarray(values - values.flat[0])
    return np.asarray(values / np.timedelta64(1, "s")) if values.dtype.kind == "m" else values
