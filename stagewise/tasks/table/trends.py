"""Straight trends of the target in single inputs, which alone go on beyond the range of train."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stagewise.tasks.table.encoding import LINEAR_WITHIN

Array = NDArray[np.float64]

MOST_TRENDS = 32
TRIED, KEPT = 0.01, 0.1  # the share of the otherwise unexplained variance that an input explains
CLEAR = 25  # that share times the rows; it is the square of a t statistic
BEND = 0.3  # by this share of a slope, those of an input's two halves may differ from it
REACH = 2  # times the width of its values, that a trend without any noise goes on


class Trends(nn.Module):
    """A sum of straight lines, each of which levels off at some distance from train."""

    places: Tensor
    lines: Tensor

    def __init__(self, places: list[int], lines: list[list[float]]) -> None:
        """Take each trend's input, and its (centre, slope, lowest input, highest input)."""
        super().__init__()
        self.register_buffer("places", torch.tensor(places, dtype=torch.long), persistent=False)
        self.register_buffer("lines", torch.tensor(lines).reshape(-1, 4).T, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        """Map [row, input] to [row, 1]."""
        centres, slopes, lowest, highest = self.lines
        values = _uncompressed(rows[:, self.places]).clamp(lowest, highest)
        return ((values - centres) * slopes).sum(dim=1, keepdim=True)


def _uncompressed(inputs: Tensor) -> Tensor:
    """Undo the logarithm by which the encoding counts far values."""
    inner = inputs.clamp(-LINEAR_WITHIN, LINEAR_WITHIN)
    return inner + (inputs - inner).sinh()


def find_trends(numbers: Tensor, answers: Tensor) -> tuple[list[int], list[list[float]]]:
    """Fit a linear model, and keep the inputs that are strong in it and straight, for `Trends`."""
    inputs, target = _uncompressed(numbers.double()).numpy(), answers.double().numpy()
    centres = inputs.mean(axis=0)
    inputs, target = inputs - centres, target - target.mean()
    chosen = _select_forward(inputs, target)
    inverse = np.linalg.pinv(inputs[:, chosen].T @ inputs[:, chosen])
    slopes = inverse @ (inputs[:, chosen].T @ target)
    residuals = target - inputs[:, chosen] @ slopes

    places, lines = [], []
    for place, slope, variance in zip(chosen, slopes, inverse.diagonal(), strict=True):
        values, explained = inputs[:, place], slope**2 / variance
        strength = explained / (explained + residuals @ residuals)  # its partial R²
        if strength >= KEPT and _bend(values, residuals) <= BEND * abs(slope):
            reach = REACH * strength * np.ptp(np.quantile(values, [0.01, 0.99]))
            ends = centres[place] + np.array([values.min() - reach, values.max() + reach])
            places.append(place)
            lines.append([float(centres[place]), float(slope), *ends.tolist()])
    return places, lines


def _select_forward(inputs: Array, target: Array) -> list[int]:
    """Add the input that explains most of what is left, so that of two alike only one is taken."""
    chosen: list[int] = []
    least = max(TRIED, CLEAR / len(target))
    while len(chosen) < min(MOST_TRENDS, inputs.shape[1]):
        sizes = np.square(inputs).sum(axis=0)
        gains = np.square(target @ inputs) / (sizes + 1e-3 * len(target))
        place = int(gains.argmax())
        if gains[place] <= least * (target @ target + 1e-9 * len(target)):
            break
        chosen.append(place)
        direction = inputs[:, place] / np.sqrt(sizes[place])
        target = target - direction * (direction @ target)
        inputs = inputs - np.outer(direction, direction @ inputs)
    return chosen


def _bend(values: Array, residuals: Array) -> float:
    """Give the steeper of the residuals' slopes in the lower half of the values and the upper."""
    middle, slopes = np.median(values), []
    for half in (values <= middle, values >= middle):
        centred = values[half] - values[half].mean()
        if not np.ptp(centred):  # two values show no line
            return np.inf
        slopes.append(abs(centred @ residuals[half]) / (centred @ centred))
    return float(max(slopes))
