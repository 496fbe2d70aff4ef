"""Whether pictures are copies of one another, or consecutive slices of one thing."""

import hashlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stagewise.io.images.pixels.stacks import Pixels

SIDE = 24  # of a thumbnail
APART = 5  # places, after which consecutive slices are less alike
FADING = 0.85  # the most that neighbours may differ, as a share of what those so far apart do
MOST_COMPARED = 2000


def digest(pixels: Pixels) -> bytes:
    """Hash a picture so that its flips and quarter turns give the same, and all else another."""
    bits = pixels.view(f"u{pixels.itemsize}")
    rows, columns = (bits.sum(axis=(0, axis), dtype=np.uint64) for axis in (2, 1))
    profiles = sorted(min(it.tobytes(), it[::-1].tobytes()) for it in (rows, columns))
    return hashlib.sha256(b"".join(profiles)).hexdigest()[:32].encode()


def grey_of(pixels: Pixels) -> NDArray[np.float32]:
    """Average the channels, with 0 for what is not finite."""
    grey = np.nan_to_num(pixels.mean(axis=0, dtype=np.float32), copy=False, posinf=0, neginf=0)
    return np.asarray(grey)


def thumbnail(pixels: Pixels) -> NDArray[np.float16]:
    """Shrink a picture to a flat vector with a mean of 0 and an rms of 1."""
    grey = grey_of(pixels)
    small = np.array(Image.fromarray(grey).resize((SIDE, SIDE), Image.Resampling.BOX), float)
    return ((small - small.mean()) / (small.std() or 1)).ravel().astype(np.float16)


def are_consecutive(
    thumbnails: NDArray[np.float16], shapes: NDArray[np.intp], fading: float = FADING
) -> bool:
    """Tell whether neighbours have one size, and likeness fades along their order.

    It does not fade among pictures that are only sorted by kind.
    """
    some = thumbnails[:MOST_COMPARED].astype(np.float32)
    if len(some) < 2 * APART or np.diff(shapes, axis=0).any(axis=1).mean() > 1 / 2:
        return False
    near, far = (np.median(np.square(some[it:] - some[:-it]).mean(axis=1)) for it in (1, APART))
    return bool(near < fading * far)
