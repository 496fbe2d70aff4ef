"""The rival: `find` with the denoising and the least depth that do best on validation frames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagewise.core.parallel import threaded_map
from stagewise.core.scores import Counts, add_up
from stagewise.tasks.xpoint.dataset.split import Labelled, LabelledSplit
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.labels.denoising import Denoiser, denoised
from stagewise.tasks.xpoint.labels.depth import DEPTHS, depths
from stagewise.tasks.xpoint.labels.finder import nulls_of
from stagewise.tasks.xpoint.labels.options import Denoise
from stagewise.tasks.xpoint.model.matching import f1, named, tally, tally_by_threshold
from stagewise.tasks.xpoint.scoring.metrics import CLOSE, CONDITIONS, Evaluate, with_noise

WIDTHS = (2 ** (np.arange(41) / 5)).round(2)  # cells
PATIENCE = 2  # widths tried beyond the best, on either side

Case = tuple[Frame, Array]  # a frame as it is given, and its true X-points


@dataclass(frozen=True)
class Choice:
    denoise: Denoise
    min_depth: float

    def points(self, frame: Frame) -> Array:
        frame = denoised(frame, self.denoise)
        nulls = nulls_of(frame)["X"]
        if not self.min_depth:
            return nulls
        return nulls[depths(frame, {"X": nulls})["X"][:, 0] >= self.min_depth]


def best_choices(cases: Sequence[Case], radii: Sequence[float]) -> list[Choice]:
    """Choose for each radius. The widths are tried outwards from that which `auto` would take."""
    frames, at_once = [frame for frame, _ in cases], cases[0][0].grid.frames_at_once
    denoisers: list[Denoiser] = []  # made only if the frames need a filter

    def quality(denoise: Denoise) -> Array:
        """Compute F1 as [radius, depth]."""

        def tallies(n: int) -> Array:
            frame = denoisers[n].denoised(denoise) if denoise else frames[n]
            nulls = nulls_of(frame)["X"]
            scored = nulls, depths(frame, {"X": nulls})["X"][:, 0], cases[n][1], frame.grid
            return np.array([tally_by_threshold(*scored, radius, DEPTHS) for radius in radii])

        return f1(np.sum(list(threaded_map(tallies, range(len(cases)), at_once)), axis=0))

    tried: dict[Denoise, Array] = {0: quality(0)}
    if tried[0].max(axis=1).min() < 1:
        denoisers += threaded_map(Denoiser, frames, at_once)
        tried["auto"], start = quality("auto"), _nearest_to_auto(denoisers[:5])
        rows, wanted = dict[int, Array](), {start}
        while wanted:
            rows |= {place: quality(float(WIDTHS[place])) for place in wanted}
            best = [max(rows, key=lambda it: rows[it][n].max()) for n in range(len(radii))]
            near = {place + step for place in best for step in range(-PATIENCE, PATIENCE + 1)}
            wanted = near & set(range(len(WIDTHS))) - rows.keys()
        tried |= {float(WIDTHS[place]): rows[place] for place in sorted(rows)}
    winners = [max(tried, key=lambda it: tried[it][n].max()) for n in range(len(radii))]
    return [Choice(it, float(DEPTHS[tried[it][n].argmax()])) for n, it in enumerate(winners)]


def _nearest_to_auto(denoisers: Iterable[Denoiser]) -> int:
    widths = [np.pi / it.floor.cutoffs.mean() if it.floor else 1 for it in denoisers]
    return int(np.abs(WIDTHS - np.median(widths)).argmin())


class FinderRival:
    name = "find with its best --denoise and --min-depth"
    metrics: Sequence[str] = (
        "f1",
        *(f"{group}{name}" for group in ("noisy.", "pic.") for name in ("f1", "f1_within_2")),
    )

    def __init__(self, test: LabelledSplit, options: Evaluate) -> None:
        self.test, self.options = test, options
        self.settings: Mapping[str, Any] = options.model_dump(exclude={"main"})
        self.choices: dict[str, list[Choice]] = {}  # by the prefix of the counts, for each radius

    def fit(self) -> dict[str, Any]:
        valid, chosen = list(LabelledSplit("valid").sample()), dict[str, Any]()
        for prefix, group in CONDITIONS.items():
            cases = [(with_noise(case, prefix, self.options), case.points) for case in valid]
            radii = [self.options.radius, CLOSE] if prefix else [self.options.radius]
            self.choices[prefix] = best_choices(cases, radii)
            chosen |= {group + name: it for name, it in vars(self.choices[prefix][0]).items()}
        return {**chosen, "frames_tuned_on": len(valid)}

    def score(self, unit: str) -> Counts:
        return add_up([self._score_frame(case) for case in self.test.frames(unit)])

    def _score_frame(self, case: Labelled) -> Counts:
        counts: dict[str, int] = {}
        for prefix, choices in self.choices.items():
            frame = with_noise(case, prefix, self.options)
            radii = {prefix: self.options.radius, f"{prefix}close_": CLOSE}
            for (name, radius), choice in zip(radii.items(), choices, strict=False):
                counts |= named(name, tally(choice.points(frame), case.points, frame.grid, radius))
        return counts
