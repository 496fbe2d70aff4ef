"""From a network's logits to classes, for whole pictures, and the threshold that does it best."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, logit
from torch import Tensor

from stagewise.io.images.stacks import IGNORED, Labels, Pixels
from stagewise.nn.tiling import TILE, Tile, tiles
from stagewise.tasks.masks.scaling import Scaling

THRESHOLDS = np.arange(-6, 10, 0.25)  # as logits


@dataclass(frozen=True)
class Segmenter:
    """A pixel gets the likeliest foreground class, if all of them together reach a threshold."""

    logits: Callable[[NDArray[np.float32]], Tensor]  # from (channels, h, w) to (classes, h, w)
    scaling: Scaling
    stride: int
    reach: int
    tile: int = TILE

    def odds(self, pixels: Pixels) -> Iterator[tuple[Tile, NDArray[Any], NDArray[Any]]]:
        """Yield by tile the logit of any foreground, and the likeliest class of it."""
        for tile in tiles(pixels.shape[1:], self.stride, self.reach, tile=self.tile):
            logits = self.logits(self.scaling(tile.cut(pixels)))[:, *tile.inner].cpu()
            yield (
                tile,
                (logits[1:].logsumexp(0) - logits[0]).numpy(),
                1 + logits[1:].numpy().argmax(0),
            )

    def labels(self, pixels: Pixels, threshold: float) -> Labels:
        labels = np.empty(pixels.shape[1:], np.uint8)
        for tile, odds, likeliest in self.odds(pixels):
            labels[tile.core] = likeliest * (odds >= logit(threshold))
        return labels

    def best_threshold(self, pictures: Iterable[tuple[Pixels, Labels]], classes: int) -> float:
        """Find the one with the highest mean Dice, or the middle one of several."""
        tally = np.zeros((classes, classes, len(THRESHOLDS) + 1))  # by truth, class and odds
        for pixels, labels in pictures:
            for tile, odds, likeliest in self.odds(pixels):
                places = labels[tile.core], likeliest, np.digitize(odds, THRESHOLDS)
                np.add.at(tally, tuple(it[places[0] != IGNORED] for it in places), 1)
        above, true = tally[..., :0:-1].cumsum(axis=2)[..., ::-1], tally.sum(axis=(1, 2))[:, None]
        dice = (above.diagonal().T / np.maximum(above.sum(axis=0) + true, 1)).sum(axis=0)
        best = THRESHOLDS[dice == dice.max()] if dice.any() else [0]
        return round(float(expit(best[len(best) // 2])), 6)


def segmenter(model: Any, facts: dict[str, Any]) -> Segmenter:
    def logits(inputs: NDArray[np.float32]) -> Tensor:
        return model(torch.from_numpy(inputs)[None].to(model.head.weight.device))[0]

    return Segmenter(logits, Scaling(**facts["scaling"]), model.stride, model.reach)
