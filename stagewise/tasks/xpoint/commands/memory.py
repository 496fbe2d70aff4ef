"""numpy's and xarray's arrays, as the contents of a file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import explaining
from stagewise.tasks.xpoint.readers.contents import Axis, Contents, Index, LazyArray, in_memory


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
