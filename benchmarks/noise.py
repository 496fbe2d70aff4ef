"""F1 against noise, for models/model.pt and two finders, on this project's test frames.

Each finder's width is the best on the validation frames for that noise. The network keeps the one
threshold that it was saved with. Draws docs/noise.png.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from stages.engine.outputs.model_file import MODEL, load_model
from stages.formats.files.parallel import threaded_map
from stages.formats.pictures import save_figure
from stages.xpoint.dataset.features import noisy_field, unit_noise
from stages.xpoint.dataset.labelled import Labelled, LabelledSplit
from stages.xpoint.field.frame import Array, Grid
from stages.xpoint.field.physics import rms
from stages.xpoint.labels.finder import find_nulls
from stages.xpoint.model.denoising import denoised
from stages.xpoint.model.detect import detect
from stages.xpoint.model.matching import f1, tally
from stages.xpoint.model.unet import UNet
from stages.xpoint.scoring.metrics import smoothed_finder

PICTURE = Path("docs/noise.png")
LEVELS = 0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4
RADII = 5, 2
SIGMAS = 0, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4
WIDTHS = 1, 2, 3, 3.5, 4, 5, 6

Locate = Callable[[Array, Array, Grid], Array]


def with_noise(case: Labelled, level: float, length: float) -> Array:
    return noisy_field(case.frame.bx, case.frame.by, level, case.rng(), length)


def without_divergence(case: Labelled, level: float) -> Array:
    """White noise, less its part along each wave vector: as from a code that keeps ∇·B at 0."""
    field, shape = np.stack([case.frame.bx, case.frame.by]), case.frame.grid.shape
    k = np.sin(2 * np.pi * np.stack(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij")))
    modes = np.fft.fft2(unit_noise(shape, 0, case.rng()))
    noise = np.fft.ifft2(modes - k * (k * modes).sum(0) / np.maximum((k * k).sum(0), 1e-12)).real
    return (field + level * rms(field) / rms(noise) * noise).astype(np.float32)


NOISES: dict[str, Callable[[Labelled, float], Array]] = {
    "white": partial(with_noise, length=0),
    "correlated over 3.5 cells": partial(with_noise, length=1),  # the full width at half height
    "white, without divergence": without_divergence,
}


def denoised_finder(bx: Array, by: Array, grid: Grid, width: float) -> Array:
    """The network's own filter, followed by the finder. The frame is periodic."""
    rim = int(3 * width) + 1
    wide = np.pad([bx, by], [(0, 0), (rim, rim), (rim, rim)], mode="wrap")
    bx, by = denoised(torch.from_numpy(wide)[None], width)[0, :, rim:-rim, rim:-rim].numpy()
    return find_nulls(bx, by, grid)["X"]


def scores(ways: Sequence[Locate], cases: Sequence[tuple[Labelled, Array]]) -> Array:
    """F1 as [way, radius]."""

    def tallies(pair: tuple[Labelled, Array]) -> list[list[object]]:
        (case, (bx, by)), grid = pair, pair[0].frame.grid
        found = (way(bx, by, grid) for way in ways)
        return [[tally(it, case.points, grid, radius) for radius in RADII] for it in found]

    return f1(np.array(list(threaded_map(tallies, cases))).sum(axis=0))


def draw(results: Mapping[str, Array], names: Sequence[str]) -> None:
    figure = Figure((11, 6.5), layout="constrained")
    panels = figure.subplots(len(RADII), len(results), sharex=True, sharey="row")
    for row, radius in enumerate(RADII):
        panels[row, 0].set_ylabel(f"F1 within {radius} cells")
        for axes, values in zip(panels[row], results.values(), strict=True):
            for curve, name, style in zip(
                values[..., row].T, names, ("o-", "s-", "^:"), strict=True
            ):
                axes.plot(100 * np.array(LEVELS), curve, style, markersize=4, label=name)
            axes.grid(alpha=0.3)
    for top, bottom, kind in zip(*panels, results, strict=True):
        top.set_title(kind)
        bottom.set_xlabel("noise, in % of B's rms")
    panels[0, 0].legend()
    figure.suptitle("X-points in the test frames of synthetic turbulence")
    save_figure(figure, PICTURE)


def main() -> None:
    torch.set_num_threads(1)  # the frames run side by side
    trained = load_model(MODEL)
    model = trained.model.eval().requires_grad_(False)
    assert isinstance(model, UNet)
    threshold = trained.task.facts["threshold"]
    rivals: dict[str, list[Locate]] = {
        "network": [lambda *field: detect(model, *field).points(threshold)],
        "finder after a Gaussian": [partial(smoothed_finder, sigma=it) for it in SIGMAS],
        "finder after the network's filter": [partial(denoised_finder, width=it) for it in WIDTHS],
    }
    splits = [list(LabelledSplit(split).frames()) for split in ("valid", "test")]
    results = {kind: np.zeros((len(LEVELS), len(rivals), len(RADII))) for kind in NOISES}
    for kind, noisy in NOISES.items():
        for level, row in zip(LEVELS, results[kind], strict=True):
            valid, test = ([(case, noisy(case, level)) for case in split] for split in splits)
            for own, ways in zip(row, rivals.values(), strict=True):
                best = scores(ways, valid).argmax(axis=0) if len(ways) > 1 else [0]
                own[:] = np.broadcast_to(scores([ways[n] for n in best], test), (2, 2)).diagonal()
            shown = "; ".join(
                f"{n} {it[0]:.3f}, {it[1]:.3f}" for n, it in zip(rivals, row, strict=True)
            )
            print(f"{level:.0%} {kind}, within {RADII} cells: {shown}", flush=True)
    draw(results, list(rivals))


if __name__ == "__main__":
    main()
