"""The commands' flags as keyword arguments, for type checkers and editors."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Literal, TypedDict

StrPath = str | PathLike[str]


class Reading(TypedDict, total=False):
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
