"""The meshes of the openPMD standard, in SI units, whichever container holds them."""

import faulthandler
import multiprocessing
import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, explaining, import_extra
from stagewise.tasks.xpoint.readers.contents import (
    Arrays,
    Axis,
    Contents,
    Index,
    LazyArray,
    in_memory,
    text,
)
from stagewise.tasks.xpoint.readers.options import Reading

Attributes = Mapping[str, Any]


class Component(NamedTuple):
    """A scalar record or one component of a vector, with its own and its record's attributes."""

    key: str
    attributes: Attributes
    values: LazyArray | None  # or it is constant, and has its `value` and `shape` as attributes


def openpmd_contents(
    steps: Mapping[int, Callable[[], Arrays]], parts: Sequence[Path] = ()
) -> Contents:
    return Contents("openPMD", {n: steps[n] for n in sorted(steps)}, parts, scaled_current=True)


def mesh_arrays(path: Path, step: Attributes, components: Iterable[Component]) -> Arrays:
    """List a step's meshes, each with the time at which it is given."""
    found = {}
    for key, attributes, values in components:
        if values is None and not {"value", "shape"} <= attributes.keys():
            continue
        found[key] = _mesh(f"{path}: {key}", attributes, values or _constant(attributes))
        if "time" in step:
            time = np.float64(step["time"]) + np.float64(attributes.get("timeOffset", 0))
            found[f"{key}/@time"] = in_memory(np.asarray(time * _factor(step, "timeUnitSI")))
    return found


def _mesh(where: str, attributes: Attributes, values: LazyArray) -> LazyArray:
    def read(index: Index) -> NDArray[Any]:
        return values.read(index) * _factor(attributes, "unitSI")

    def axes() -> list[Axis]:
        with explaining(where, "has no grid as openPMD defines it", KeyError, ValueError):
            return _axes(where, attributes, values.shape)

    return replace(values, read=read, axes=axes)


def _axes(where: str, attributes: Attributes, shape: tuple[int, ...]) -> list[Axis]:
    geometry = text(attributes.get("geometry", "cartesian"))
    labels = [text(label) for label in np.ravel(attributes["axisLabels"])]
    is_round = geometry == "thetaMode" and len(shape) == len(labels) + 1
    if geometry != "cartesian" and not (is_round and shape[0] == 1):
        raise UserError(
            f"{where} has the geometry {geometry}; cartesian meshes can be read, and thetaMode "
            "with the mode 0 alone"
        )
    # Some codes give a position along all three axes of a mesh that has two.
    within = np.ravel(attributes.get("position", [0] * len(labels)))[-len(labels) :]
    grid = attributes["gridGlobalOffset"], attributes["gridSpacing"], within
    units = np.broadcast_to(_factor(attributes, "gridUnitSI"), len(labels))
    described = list(zip(labels, *map(np.ravel, grid), units, strict=True))
    if text(attributes.get("dataOrder", "C")) == "F":  # listed in the order of Fortran's indices
        described.reverse()
    return [Axis()] * is_round + [
        Axis(label, (start + np.float64(step) * (np.arange(size) + position)) * unit)
        for (label, start, step, position, unit), size in zip(
            described, shape[is_round:], strict=True
        )
    ]


def _factor(attributes: Attributes, name: str) -> NDArray[np.float64]:
    """Look up a factor to SI. Without a reference frequency, Smilei writes 0 or infinity."""
    factor = np.squeeze(attributes.get(name, 1.0)).astype(float)
    return np.where(np.isfinite(factor) & (factor != 0), factor, 1.0)


def _constant(attributes: Attributes) -> LazyArray:
    shape = tuple(map(int, np.ravel(attributes["shape"])))
    return in_memory(np.broadcast_to(np.squeeze(attributes["value"]), shape))


ADIOS_SUFFIXES = ".bp", ".bp4", ".bp5"


def is_adios(path: Path) -> bool:
    """Tell a container, which is a folder, by its index. A link to it may have any name."""
    return os.path.isfile(path / "md.idx") or (path.suffix in ADIOS_SUFFIXES and path.is_file())


@contextmanager
def read_adios(path: Path, _options: Reading) -> Iterator[Contents]:
    def meshes(number: int) -> Arrays:
        step, parts = call("describe", number)
        stored = {
            key: LazyArray(it[0], partial(call, "read", number, key)) for key, it in parts.items()
        }
        found = (Component(key, it[1], stored[key]) for key, it in parts.items())
        return mesh_arrays(path, step, found)

    api = import_extra("openpmd_api", f"{path}: reading ADIOS2")
    with (
        explaining(path, "is damaged, or not openPMD in ADIOS2", ChildProcessError),
        isolated(partial(_Series, api, path)) as call,
    ):
        steps = {number: partial(meshes, number) for number in call("numbers")}
        yield openpmd_contents(steps, sorted(path.glob("*")))


class _Series:
    def __init__(self, api: Any, path: Path) -> None:
        self.series = api.Series(str(path.resolve()), api.Access.read_only, '{"backend": "adios2"}')

    def numbers(self) -> list[int]:
        return list(self.series.iterations)

    def describe(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a step's attributes, and each component's shape and attributes."""
        return _attributes(self.series.iterations[number]), {
            key: (tuple(part.shape), _attributes(record) | _attributes(part))
            for key, (record, part) in self._components(number).items()
        }

    def read(self, number: int, key: str, index: Index) -> NDArray[Any]:
        values = self._components(number)[key][1].load_chunk()
        self.series.flush()
        return values[index]

    def _components(self, number: int) -> dict[str, tuple[Any, Any]]:
        return {
            name if record.scalar else f"{name}/{letter}": (record, part)
            for name, record in self.series.iterations[number].meshes.items()
            for letter, part in record.items()
        }


def _attributes(holder: Any) -> dict[str, Any]:
    return {name: holder.get_attribute(name) for name in holder.attributes}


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
