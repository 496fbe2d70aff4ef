"""The meshes of the openPMD standard, in SI units, whichever container holds them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, explaining
from stagewise.tasks.xpoint.readers.contents import Arrays, Axis, Contents, Index, Stored, in_memory
from stagewise.tasks.xpoint.readers.packing import text

Attributes = Mapping[str, Any]


class Component(NamedTuple):
    """A scalar record or one component of a vector, with its own and its record's attributes."""

    key: str
    attributes: Attributes
    values: Stored | None  # or it is constant, and has its `value` and `shape` as attributes


def contents(steps: Mapping[int, Callable[[], Arrays]], parts: Sequence[Path] = ()) -> Contents:
    return Contents("openPMD", {n: steps[n] for n in sorted(steps)}, parts, scaled_current=True)


def arrays(path: Path, step: Attributes, components: Iterable[Component]) -> Arrays:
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


def _mesh(where: str, attributes: Attributes, values: Stored) -> Stored:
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


def _constant(attributes: Attributes) -> Stored:
    shape = tuple(map(int, np.ravel(attributes["shape"])))
    return in_memory(np.broadcast_to(np.squeeze(attributes["value"]), shape))
