"""From a network's logits to the classes of whole pictures, and the threshold that does it best."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, logit
from torch import Tensor, nn

from stagewise.core.console import UserError
from stagewise.core.thresholds import best_threshold, f1_score
from stagewise.io.images.stacks import Pixels
from stagewise.nn.tiling import TILE, Tile, tiles
from stagewise.tasks.masks.store import IGNORED, Labels, Scaling

THRESHOLDS = np.arange(-6, 10, 0.25)  # as logits

Inputs = NDArray[np.float32]  # scaled pixels, (channels, height, width)


@dataclass(frozen=True)
class Segmenter:
    """Gives a pixel the likeliest foreground class, if all of them together reach a threshold."""

    logits: Callable[[Inputs], Tensor]  # gives (classes, height, width), for inputs of any size
    scaling: Scaling
    stride: int  # that the tiles start at multiples of
    reach: int  # how many pixels of its surroundings a tile needs
    tile: int = TILE

    def foreground_logits(
        self, pixels: Pixels
    ) -> Iterator[tuple[Tile, NDArray[Any], NDArray[np.intp]]]:
        """Yield each tile with the logit of any foreground, and the likeliest foreground class."""
        for tile in tiles(pixels.shape[1:], self.stride, self.reach, tile=self.tile):
            logits = self.logits(self.scaling(tile.cut(pixels)))[:, *tile.inner].cpu()
            background, foreground = logits[0], logits[1:]
            likeliest = 1 + foreground.numpy().argmax(0)
            yield tile, (foreground.logsumexp(0) - background).numpy(), likeliest

    def labels(self, pixels: Pixels, threshold: float) -> Labels:
        labels = np.empty(pixels.shape[1:], np.uint8)
        for tile, logits, likeliest in self.foreground_logits(pixels):
            labels[tile.core] = np.where(logits >= logit(threshold), likeliest, 0)
        return labels

    def choose_threshold(self, pictures: Iterable[tuple[Pixels, Labels]], classes: int) -> float:
        """Find the probability at which the mean Dice of the foreground classes is highest."""
        # By true class, likeliest class, and the number of thresholds that the pixel reaches.
        histogram = np.zeros((classes, classes, len(THRESHOLDS) + 1))
        for pixels, labels in pictures:
            for tile, logits, likeliest in self.foreground_logits(pixels):
                true, reached = labels[tile.core], np.digitize(logits, THRESHOLDS)
                labelled = true != IGNORED
                np.add.at(histogram, (true[labelled], likeliest[labelled], reached[labelled]), 1)

        # [true class, found class, threshold]
        confusion = histogram.sum(axis=2, keepdims=True) - histogram.cumsum(axis=2)[..., :-1]
        hits = confusion.diagonal().T
        false_alarms = confusion.sum(axis=0) - hits
        misses = histogram.sum(axis=(1, 2))[:, None] - hits
        dice = f1_score(hits, false_alarms, misses).sum(axis=0)
        if not dice.any():
            return 0.5
        return round(float(expit(best_threshold(THRESHOLDS, dice))), 6)


def network_segmenter(model: Any, facts: Mapping[str, Any]) -> Segmenter:
    """Apply a network to pictures of any size.

    One that states its `stride` and `reach` gets large tiles, and its result is that of one pass
    over the whole. Any other may take only the size that it was trained on, and so gets that.
    """
    scaling, size = Scaling(**facts["scaling"]), facts["size"]
    classes, device = len(facts["classes"]), next(model.parameters()).device

    def of_batch(batch: NDArray[np.float32]) -> Tensor:
        return network_logits(model, torch.from_numpy(batch).to(device), classes)

    if hasattr(model, "stride") and hasattr(model, "reach"):
        return Segmenter(
            lambda inputs: of_batch(inputs[None])[0], scaling, model.stride, model.reach
        )
    in_windows = partial(_sliding_window, of_batch, size)
    return Segmenter(in_windows, scaling, stride=1, reach=size, tile=2 * TILE)


def network_logits(model: nn.Module, inputs: Tensor, classes: int) -> Tensor:
    """Run a network on a batch, and refuse any output but a logit for each class and pixel."""
    logits = model(inputs)
    expected = (len(inputs), classes, *inputs.shape[2:])
    given = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if given != expected:
        raise UserError(
            f"build_model: the network gives {given} for pixels of the shape "
            f"{tuple(inputs.shape)}; it must give a tensor of logits of the shape {expected}, "
            "which is (batch, classes, height, width), with the background as class 0"
        )
    return logits.float()


def _sliding_window(
    of_batch: Callable[[NDArray[np.float32]], Tensor], size: int, inputs: Inputs
) -> Tensor:
    """Compute logits from overlapping square windows, each of which decides only its middle."""
    height, width = inputs.shape[1:]
    inputs = padded_to(inputs, size)
    columns = _windows_along(inputs.shape[2], size)
    strips = []
    for rows, kept_rows in _windows_along(inputs.shape[1], size):
        windows = of_batch(np.stack([inputs[:, rows, span] for span, _ in columns]))
        middles = [
            logits[:, kept_rows, kept] for logits, (_, kept) in zip(windows, columns, strict=True)
        ]
        strips.append(torch.cat(middles, dim=2))
    return torch.cat(strips, dim=1)[:, :height, :width]


def _windows_along(length: int, size: int) -> list[tuple[slice, slice]]:
    """List where each window lies on an axis, and which part of the window it decides."""
    margin = size // 4
    windows, decided = [], 0
    while decided < length:
        start = min(max(decided - margin, 0), length - size)
        stop = size if start + size == length else size - margin
        windows.append((slice(start, start + size), slice(decided - start, stop)))
        decided = start + stop
    return windows


def padded_to(inputs: Inputs, size: int) -> Inputs:
    """Mirror a small picture at its lower and right edges, until both sides have `size` pixels."""
    below, right = (max(size - side, 0) for side in inputs.shape[1:])
    return np.pad(inputs, [(0, 0), (0, below), (0, right)], mode="symmetric")
