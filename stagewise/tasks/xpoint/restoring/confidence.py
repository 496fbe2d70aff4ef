"""The probability that a null of a restored field is real.

It must exist, which takes a depth well above the error of ψ, and it must be in the right place,
which takes slopes of B well above the error of B. Each is a logistic function of those ratios,
fitted on validation frames.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from scipy.optimize import minimize
from scipy.special import expit

from stagewise.tasks.xpoint.field.frame import Array
from stagewise.tasks.xpoint.model.matching import RADIUS
from stagewise.tasks.xpoint.restoring.frames import Restored

NEAR = 2.0  # cells of the network's grid, where that is more than RADIUS
PRIOR = np.array([1.0, 1.0, 0, 0, 1.0, 0, 1.5, 0])  # what few points leave the weights near
STEPS = np.array([(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)])


def reach(restored: Restored) -> float:
    """Give the cells within which a true point makes a found one real."""
    return max(
        RADIUS, NEAR * float(np.divide(restored.frame.grid.shape, restored.grid.shape).max())
    )


def evidence(restored: Restored, nulls: Array, flux: Array) -> Array:
    """Take the logarithms (n, 3) of each null's flux and of its two slopes, over their errors."""
    frame, error = restored.frame, restored.error_at(nulls)
    around = np.moveaxis(nulls + STEPS[:, None], -1, 0)
    around = np.where(np.reshape(frame.grid.periodic, (2, 1, 1)), around, _inside(around, frame.bx))
    field = np.stack(
        [map_coordinates(it, around, float, 1, "grid-wrap") for it in (frame.bx, frame.by)]
    )
    jacobians = (field[:, ::2] - field[:, 1::2]).transpose(2, 0, 1)
    steep, gentle = np.linalg.svd(jacobians, compute_uv=False).T * reach(restored)
    cell = np.sqrt(np.abs(np.prod(restored.grid.spacing)))
    return np.log((np.column_stack([flux / cell, gentle, steep]) / error[:, None]).clip(0.02, 1e4))


def _inside(indices: Array, values: Array) -> Array:
    return indices.clip(0, np.reshape(values.shape, (2, 1, 1)) - 1)


def probability(weights: Sequence[float] | Array, evidences: Array) -> Array:
    exists, placed = np.reshape(weights, (2, 4))
    return expit(exists[0] + evidences @ exists[1:]) * expit(placed[0] + evidences @ placed[1:])


def fit_weights(evidences: Array, real: NDArray[np.bool_]) -> list[float]:
    def surprise(weights: Array) -> float:
        chance = probability(weights, evidences).clip(1e-6, 1 - 1e-6)
        return float(
            np.square(weights - PRIOR).sum() - np.log(np.where(real, chance, 1 - chance)).sum()
        )

    return [round(float(it), 4) for it in minimize(surprise, PRIOR, method="L-BFGS-B").x]
