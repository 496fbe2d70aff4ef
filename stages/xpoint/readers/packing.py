"""Values that are packed or left out, by the conventions of netCDF."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

PACKING = "_FillValue", "missing_value", "_Unsigned", "scale_factor", "add_offset"


def unpacked(values: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Mask the values that stand for none, and then apply `scale_factor` and `add_offset`."""
    if values.dtype.kind not in "fiu":
        return values
    absent = np.zeros(values.shape, bool)
    for name in ("_FillValue", "missing_value"):
        for fill in _numbers(attributes, name).astype(values.dtype):
            absent |= np.isnan(values) if np.isnan(fill) else values == fill
    if text(attributes.get("_Unsigned", "")) == "true":
        values = values.view(values.dtype.str.replace("i", "u"))
    for scale in _numbers(attributes, "scale_factor")[:1]:
        values = values * np.float64(scale)
    for offset in _numbers(attributes, "add_offset")[:1]:
        values = values + np.float64(offset)
    return np.ma.array(values, mask=absent) if absent.any() else values


def text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _numbers(attributes: Mapping[str, Any], name: str) -> NDArray[Any]:
    values = np.ravel(attributes.get(name, ()))
    return values if values.dtype.kind in "fiu" else np.empty(0)
