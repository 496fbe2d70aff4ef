"""Values that are packed or left out, by the conventions of netCDF."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

LIMITS = "valid_range", "valid_min", "valid_max"
PACKING = "_FillValue", "missing_value", "_Unsigned", "scale_factor", "add_offset", *LIMITS


def unpacked(values: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Mask fill values and invalid ones, and apply `scale_factor` and `add_offset`."""
    if values.dtype.kind not in "fiu":
        return values
    absent = np.zeros(values.shape, bool)
    for name in ("_FillValue", "missing_value"):
        for fill in _numbers(attributes, name).astype(values.dtype):
            absent |= np.isnan(values) if np.isnan(fill) else values == fill
    stored = values = _unsigned(values, attributes)
    for scale in _numbers(attributes, "scale_factor")[:1]:
        values = values * np.float64(scale)
    for offset in _numbers(attributes, "add_offset")[:1]:
        values = values + np.float64(offset)
    valid_range, valid_min, valid_max = (
        _unsigned(_numbers(attributes, name), attributes) for name in LIMITS
    )
    for limit in (*valid_range[:1], *valid_min[:1]):
        absent |= ~_within(np.greater_equal, limit, stored, values)
    for limit in (*valid_range[1:2], *valid_max[:1]):
        absent |= ~_within(np.less_equal, limit, stored, values)
    return np.ma.array(values, mask=absent) if absent.any() else values


def _within(
    compare: np.ufunc, limit: np.generic, stored: NDArray[Any], values: NDArray[Any]
) -> NDArray[np.bool_]:
    """Apply a limit to the stored values, as CF says, unless it is a float and they are not."""
    if stored.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return compare(stored, limit.astype(stored.dtype))
    return compare(values if limit.dtype.kind == "f" else stored, limit)


def _unsigned(values: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    is_unsigned = text(attributes.get("_Unsigned", "")) == "true"
    return values.view(values.dtype.str.replace("i", "u")) if is_unsigned else values


def text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _numbers(attributes: Mapping[str, Any], name: str) -> NDArray[Any]:
    values = np.ravel(attributes.get(name, ()))
    return values if values.dtype.kind in "fiu" else np.empty(0)
