"""F1 against noise, for models/model.pt and its rival, on synthetic and on Gkeyll turbulence.

The rival is tuned for each kind and level of noise and for each radius, on other frames of the same
source. The network is told nothing. Needs STAGEWISE_TEST_DATA, and draws docs/noise.png.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from stagewise.core.parallel import ordered_map
from stagewise.io.figures import save_figure
from stagewise.tasks.xpoint.augmentation import unit_noise
from stagewise.tasks.xpoint.dataset import Labelled, LabelledSplit
from stagewise.tasks.xpoint.evaluation import Case, best_choices
from stagewise.tasks.xpoint.field.frame import Array, Frame, rms
from stagewise.tasks.xpoint.ingest.runs import open_runs
from stagewise.tasks.xpoint.labels.finder import find_nulls
from stagewise.tasks.xpoint.model.matching import f1, tally
from stagewise.tasks.xpoint.readers.options import Reading
from stagewise.tasks.xpoint.task import XPoints
from stagewise.training.model_file import MODEL, Trained, load_model

PICTURE = Path("docs/noise.png")
LEVELS = 0.02, 0.05, 0.15, 0.3
RADII = 5, 2
GKEYLL_DRAWS = 3  # of noise on each frame, as the run is short

Fold = tuple[Sequence[Labelled], Sequence[Labelled]]  # to tune the rival on, and to score


def outside(path: str) -> list[Frame]:
    (run,) = open_runs([Path(os.environ["STAGEWISE_TEST_DATA"]) / path], Reading.model_validate({}))
    return list(run.frames())


@cache
def measured_noise() -> list[Array]:
    frames = outside("pic/noise")
    return [np.stack([frame.bx, frame.by]) / rms(frame.bx, frame.by) for frame in frames]


def real_noise(rng: np.random.Generator) -> Array:
    """Take one of the frames of pure noise, shifted at random."""
    noise = measured_noise()[rng.integers(len(measured_noise()))]
    return np.roll(noise, rng.integers(256, size=2), (1, 2))


NOISES: dict[str, Callable[[np.random.Generator], Array]] = {
    "white": partial(unit_noise, (256, 256), 0),
    "correlated": partial(unit_noise, (256, 256), 1),
    "real particle-in-cell": real_noise,
}


def sources() -> dict[str, list[Fold]]:
    valid, test = (
        [case for case in LabelledSplit(split).frames() if case.run.startswith("run_")]
        for split in ("valid", "test")
    )
    even: list[Labelled] = []
    odd: list[Labelled] = []
    for index, frame in enumerate(outside("gkeyll/turbulence")):
        points = find_nulls(frame.bx, frame.by, frame.grid)["X"]
        half = odd if index % 2 else even
        half += [Labelled(f"draw {draw}", frame, points) for draw in range(GKEYLL_DRAWS)]
    return {"synthetic": [(valid, test)], "Gkeyll": [(even, odd), (odd, even)]}


def network(trained: Trained, frame: Frame) -> Array:
    assert isinstance(trained.task, XPoints)
    return trained.task.method.detect(trained.model, frame).points(trained.task.facts["threshold"])


def scores(trained: Trained, folds: Sequence[Fold], kind: str, level: float) -> Array:
    """Compute F1 as [(network, rival), radius]."""

    def noisy(case: Labelled) -> Case:
        strength = np.float32(level * rms(case.frame.bx, case.frame.by))
        return case.with_noise(strength * NOISES[kind](case.rng())), case.points

    tallies = np.zeros((2, len(RADII), 3), dtype=int)
    for tuning, test in folds:
        choices = best_choices(list(map(noisy, tuning)), RADII)
        for frame, true in map(noisy, test):
            by_network = network(trained, frame)
            for place, (radius, choice) in enumerate(zip(RADII, choices, strict=True)):
                both = by_network, choice.points(frame)
                tallies[:, place] += [tally(found, true, frame.grid, radius) for found in both]
    return f1(tallies)


def draw(results: Mapping[tuple[str, str], Array]) -> None:
    figure = Figure((11, 6.5), layout="constrained")
    panels = figure.subplots(len(RADII), len(NOISES), sharex=True, sharey="row")
    for (source, kind), values in results.items():
        colour, column = "C0" if source == "synthetic" else "C1", list(NOISES).index(kind)
        for row, radius in enumerate(RADII):
            axes = panels[row, column]
            for who, (name, style) in enumerate({"network": "o-", "rival": "^:"}.items()):
                curve, label = values[:, who, row], f"{source}, {name}"
                axes.plot(100 * np.array(LEVELS), curve, style, c=colour, ms=4, label=label)
            axes.grid(alpha=0.3)
            panels[row, 0].set_ylabel(f"F1 within {radius} cells")
        panels[0, column].set_title(f"{kind} noise")
        panels[-1, column].set_xlabel("noise, in % of B's rms")
    panels[0, 0].legend()
    figure.suptitle("X-points in turbulence: the network, and the best filter and finder")
    save_figure(figure, PICTURE)


def main() -> None:
    torch.set_num_threads(1)  # the levels run side by side
    trained, results = load_model(MODEL), {}
    trained.model.eval().requires_grad_(False)
    for source, folds in sources().items():
        for kind in NOISES:
            rows = list(ordered_map(partial(scores, trained, folds, kind), LEVELS))
            results[source, kind] = np.array(rows)
            for level, (by_network, by_rival) in zip(LEVELS, rows, strict=True):
                shown = f"network {by_network.round(3)}, rival {by_rival.round(3)}"
                print(f"{source}, {level:.0%} {kind}, within {RADII} cells: {shown}", flush=True)
        scored = np.array([results[source, kind] for kind in NOISES])
        leads = scored[:, :, 0] - scored[:, :, 1]
        strong = leads[:, np.array(LEVELS) >= 0.15].mean(axis=(0, 1))
        print(f"{source}: least lead {leads[..., 0].min():.3f}; at 15 and 30%, {strong.round(3)}")
    draw(results)


if __name__ == "__main__":
    main()
