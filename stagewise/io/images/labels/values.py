"""What the pixels of a mask say: a number or a colour each, as one integer."""

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError
from stagewise.io.images.pixels.stacks import Pixels, Stack, on_black, white

COLOUR = 1 << 30  # marks #rrggbb; a grey counts as its number
UNKNOWN = -COLOUR  # stands for NaN
Values = NDArray[np.int32]


def mask_values(stack: Stack, raw: Pixels) -> Values:
    """Read numbers, colours, fractions as 0 to 255, or one channel per class as its number."""
    if stack.palette is not None:
        used = stack.palette[np.unique(raw).astype(int)]
        if len(np.unique(used, axis=0)) < len(used):  # then only the indices tell them apart
            return raw[0].astype(np.int32)
    pixels = stack.shown(raw)
    if len(raw) > 1 and raw.max() == 1 and (raw.sum(axis=0) == 1).all():
        return raw.argmax(axis=0).astype(np.int32)
    if stack.hides_black:
        raise UserError(
            f"{stack.where}: has black paint on transparency; put a background under it"
        )
    if len(pixels) in (2, 4) and white(pixels) > 1:
        pixels = on_black(pixels)
    if pixels.dtype.kind == "f":
        pixels = np.where(np.isfinite(pixels), pixels, np.nan)
        is_fraction = ((pixels % 1 > 0).any() or len(pixels) == 3) and not (pixels > 1.001).any()
        pixels = np.nan_to_num(np.round(pixels * (255 if is_fraction else 1)), nan=UNKNOWN)
    if len(pixels) == 1:
        return pixels[0].clip(max=min(int(pixels.max()), COLOUR - 1)).astype(np.int32)
    if len(pixels) != 3:
        raise UserError(
            f"{stack.where}: has {len(pixels)} channels; a mask has a number or a colour for each "
            "pixel, or a 1 in exactly one channel"
        )
    red, green, blue = pixels.astype(np.int32) >> 8 * (pixels.dtype == np.uint16)
    return np.where((red == green) & (red == blue), red, COLOUR | red << 16 | green << 8 | blue)


def channels_of(values: list[int]) -> NDArray[np.float32]:
    """Give red, green and blue, as (values, 3). A number is all three."""
    column = np.array(values)[:, None]
    return np.where(column >= COLOUR, column >> [16, 8, 0] & 255, column).astype(np.float32)


def distances(values: list[int], value: int) -> NDArray[np.float32]:
    """Measure how far each is from `value`, in the channel where they differ most."""
    return np.abs(channels_of(values) - channels_of([value])).max(axis=1)
