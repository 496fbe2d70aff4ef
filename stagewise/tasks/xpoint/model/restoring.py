"""The probability that a null of a restored field is real.

It must exist, which takes a depth well above the error of ψ, and it must be in the right place,
which takes slopes of B well above the error of B. Each is a logistic function of those ratios,
fitted on validation frames.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from stagewise.core.console import warn
from stagewise.core.scores import Counts
from stagewise.core.splits import Split
from stagewise.tasks.xpoint.dataset.patches import PatchStore
from stagewise.tasks.xpoint.dataset.split import Labelled, LabelledSplit
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid
from stagewise.tasks.xpoint.field.paths import FRAMES, LABELS, PATCHES
from stagewise.tasks.xpoint.field.physics import rms
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.labels.depth import DEPTHS, depths, ranking
from stagewise.tasks.xpoint.labels.finder import find_nulls, nulls_of, nulls_of_quiet_frame
from stagewise.tasks.xpoint.model import matching
from stagewise.tasks.xpoint.model.matching import RADIUS, THRESHOLDS
from stagewise.tasks.xpoint.model.method import Model
from stagewise.tasks.xpoint.model.restorer import Restored, Restorer, restore, restoring_loss
from stagewise.tasks.xpoint.model.restorer_samples import FieldSamples, drawn_noise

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


# Calibration draws noise on each validation frame, the more often the fewer cells they have.
FEWEST_DRAWS, MOST_DRAWS, CELLS = 2, 32, 2**22
AGREEMENT = 0.8  # in F1: with less, the labels are something else than nulls


def dataset(split: Split, settings: Model) -> FieldSamples:
    return FieldSamples(PatchStore(PATCHES, split), FRAMES, settings)


def build_model(settings: Model) -> Restorer:
    return Restorer(settings)


def loss(model: Restorer, batch: list[Tensor], _settings: Model) -> tuple[Tensor, float]:
    return _loss(model(*batch[:3]), batch)


def _loss(output: Tensor, batch: list[Tensor]) -> tuple[Tensor, float]:
    bands, _, error, clean = batch
    return restoring_loss(output, bands[:, :2], error, clean).sum(), len(clean)


def validate(model: Restorer, batch: list[Tensor], _settings: Model) -> Counts:
    output, grid = model(*batch[:3]), Grid(batch[0].shape[2:])  # type: ignore[arg-type]
    total, count = _loss(output, batch)
    found, true = (
        [find_nulls(bx, by, grid)["X"] for bx, by, *_ in fields.cpu().numpy()]
        for fields in (output, batch[3])
    )
    tallies = [matching.tally(*it, grid, NEAR) for it in zip(found, true, strict=True)]
    outcomes = matching.named("", np.sum(tallies, axis=0))
    return {"loss_sum": total.item(), "loss_count": count, **outcomes}


def example_output(model: Restorer, facts: Mapping[str, Any], frame: Frame) -> Array:
    """List what restoring takes off B, and the scores that points along a diagonal would get."""
    if not (restored := restore(model, frame, network_alone=True)):
        raise ValueError("the frame shows no noise")
    places, fluxes = np.linspace((1, 2), (30, 31), 8), np.geomspace(0.01, 10, 8)
    evidences = evidence(restored, places, fluxes)
    scores = probability(facts["confidence"], evidences)
    return np.concatenate(
        [frame.bx - restored.frame.bx, frame.by - restored.frame.by, scores], None
    )


def calibrate(model: Restorer, settings: Model) -> dict[str, Any]:
    """Fit the scores and choose a threshold on noisy validation frames, and a depth on clean."""
    valid, cases = list(LabelledSplit("valid").sample()), []
    draws = np.clip(CELLS // sum(it.frame.bx.size for it in valid), FEWEST_DRAWS, MOST_DRAWS)
    for case in valid:
        frame, rng = case.frame, case.rng()
        for noise, share in [drawn_noise(settings, rng) for _ in range(draws)]:
            added = np.float32(share * rms(frame.bx, frame.by)) * noise.draw(frame.grid, rng)
            if restored := restore(model, case.with_noise(added)):
                nulls = nulls_of(restored.frame)["X"]
                flux = depths(restored.frame, {"X": nulls})["X"][:, 1]
                judged = case.points, frame.grid, reach(restored)
                cases.append((nulls, evidence(restored, nulls, flux), judged))

    evidences = np.concatenate([np.empty((0, 3)), *(its for _, its, _ in cases)])
    real = [matching.is_hit(nulls, *judged) for nulls, _, judged in cases]
    weights = fit_weights(evidences, np.concatenate([np.empty(0, bool), *real]))
    tallies = np.zeros((len(THRESHOLDS), 3), dtype=int)
    for nulls, its, judged in cases:
        tallies += matching.tally_by_threshold(nulls, probability(weights, its), *judged)
    # With calibrated scores, half the best F1 is the best threshold. The peak itself is too flat
    # to be found on a few frames.
    half = matching.f1(tallies).max() / 2
    return {
        "threshold": float(THRESHOLDS[np.abs(THRESHOLDS - half).argmin()]),
        "confidence": weights,
        "min_depth": _least_depth(model, weights, valid),
    }


def _least_depth(model: Restorer, weights: list[float], valid: list[Labelled]) -> float:
    """Find out whether the labels leave out shallow points."""
    tallies = np.zeros((len(DEPTHS), 3), dtype=int)
    for case in valid:
        rows = locate(model, {"confidence": weights}, case.frame, "X", 0).points["X"]
        judged = case.points, case.frame.grid, RADIUS, DEPTHS
        tallies += matching.tally_by_threshold(rows[:, :2], rows[:, 3], *judged)
    if tallies.any() and (agreement := matching.f1(tallies).max()) < AGREEMENT:
        warn(
            f"{LABELS}: the nulls of B match these labels only at F1 {agreement:.2f}, and "
            "model.target: field finds nulls; to learn the labels, set model.target: heatmap"
        )
    return float(DEPTHS[matching.f1(tallies).argmax()])


def locate(
    model: Restorer, facts: Mapping[str, Any], frame: Frame, kinds: str, min_depth: float | None
) -> Found:
    """Find the points of these kinds, each with its score, and if asked, ranked by its depth."""
    restored = restore(model, frame)
    if restored:
        frame, nulls = restored.frame, nulls_of(restored.frame)
    else:
        frame, nulls = nulls_of_quiet_frame(frame)
    nulls = {kind: points for kind, points in nulls.items() if kind in kinds}
    least = facts["min_depth"] if min_depth is None else min_depth
    if not restored and not least and min_depth is None:
        return Found(frame, {k: np.column_stack([it, np.ones(len(it))]) for k, it in nulls.items()})
    points = {}
    for kind, sizes in depths(frame, nulls).items():
        scores: Array = np.ones(len(sizes))
        if restored:
            evidences = evidence(restored, nulls[kind], sizes[:, 1])
            scores = probability(facts["confidence"], evidences)
        rows = np.column_stack([nulls[kind], scores, sizes[:, 0]])
        rows = rows if min_depth is None else rows[ranking(sizes)]
        points[kind] = rows[rows[:, 3] >= least, : 3 if min_depth is None else 4]
    return Found(frame, points)
