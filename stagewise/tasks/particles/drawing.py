"""Pictures of rollouts."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image

from stagewise.core.files import atomic_file
from stagewise.core.metric_files import RIVALS
from stagewise.core.scores import Counts
from stagewise.io.figures import chart, legible, save_figure
from stagewise.tasks.particles.box import AXES, Array, Box
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.scoring import CURVES
from stagewise.tasks.particles.trajectories import Trajectory

MOST_FRAMES = 50
MILLISECONDS_A_FRAME = 80
MARGIN = 0.02  # of the view, so that the frame hides no particle
STRAY = 0.25  # of the true extent: how far the view follows predicted particles beyond it
FLAT = 2  # the width over the height
COLOURS = 96  # which keeps a GIF small enough for git
PANELS = {
    "energy": "kinetic energy of a particle",
    "drift": "error of the centre of mass's velocity",
    "overlapping": "share that overlaps",
    "outside": "share outside the box",
    "distance": "Wasserstein distance",
}


def draw_errors(totals: Counts, horizon: int, path: Path) -> None:
    curves = {name: means["error"] for name, means in _mean_curves(totals).items()}
    still, fall = totals["baseline_curves"].T / np.maximum(totals["weights"][:, 0], 1)
    with chart(path, (6.5, 4), "Rollouts of the test trajectories") as axes:
        for name, errors in {**curves, "standing still": still, "free fall": fall}.items():
            axes.plot(
                np.arange(len(errors)) + 1, errors, "-" if name in curves else "--", label=name
            )
        if horizon < len(still):
            axes.axvline(horizon, color="grey", linestyle=":", label="horizon")
        top = np.nanmax([*curves.values(), still, fall]) or 1
        axes.set_ylim(top * 1e-8, top * 2)
        axes.set(xlabel="steps predicted", ylabel="mean squared error of position", yscale="log")
        axes.legend(loc="lower right")


def draw_physics(totals: Counts, path: Path) -> None:
    curves = _mean_curves(totals)
    figure = Figure((11, 5.6), layout="constrained")
    *panels, key = figure.subplots(2, 3).ravel()
    steps = np.arange(len(totals["curves"])) + 1
    for axes, (curve, title) in zip(panels, PANELS.items(), strict=True):
        for name, means in curves.items():
            known = ~np.isnan(means[curve])
            axes.plot(steps[known], means[curve][known], label=name)
        if curve == "energy":
            axes.plot(steps, curves["model"]["true_energy"], "k--", label="truth")
        axes.set(title=title, xlabel="steps predicted")
        axes.set_ylim(0, 1.05 * axes.dataLim.y1 or 1)
        axes.grid(alpha=0.3)
    key.legend(*panels[0].get_legend_handles_labels(), loc="center")
    key.set_axis_off()
    save_figure(figure, path)


def _mean_curves(totals: Counts) -> dict[str, dict[str, Array]]:
    """Average the model's and the rival's curves over the particles; NaN where none was taken."""
    means = {}
    for name, prefix in (("model", ""), ("rival", RIVALS)):
        if f"{prefix}curves" in totals:
            weights = totals[f"{prefix}weights"]
            curves = totals[f"{prefix}curves"] / np.where(weights, weights, np.nan)
            means[name] = dict(zip(CURVES, curves.T, strict=True))
    return means


def save_animation(
    path: Path, true: Trajectory, predicted: Iterable[Array], steps: range, scene: Scene
) -> None:
    """Save a GIF of the `predicted` frames, those of `steps`, beside the truth if it lasts."""
    box, stride = scene.box_of(true), math.ceil(len(steps) / MOST_FRAMES)
    shown = steps[::-1][::stride][::-1]  # with the last
    frames = {
        "truth": [true.frame(step) for step in shown if steps[-1] < len(true.positions)],
        "prediction": [
            frame for step, frame in zip(steps, predicted, strict=True) if step in shown
        ],
    }
    films = {title: box.wrapped(np.array(film)) for title, film in frames.items() if film}
    view = _view(box, films.get("truth", films["prediction"]), films["prediction"])
    width, height = np.diff(view).ravel()[:2]
    is_flat = scene.dim == 2 and width > FLAT * height  # then one panel goes above the other
    rows, columns = (len(films), 1) if is_flat else (1, len(films))
    size = (7.2, 0.4 + rows * (0.9 + 6.4 * height / width)) if is_flat else (3.6 * columns, 3.9)
    figure = Figure(figsize=size, dpi=90, layout="constrained")
    canvas = FigureCanvasAgg(figure)
    projection = "3d" if scene.dim == 3 else None
    dots_by_title = {}
    for place, title in enumerate(films, 1):
        axes = figure.add_subplot(rows, columns, place, projection=projection)
        dots_by_title[title] = _panel(axes, title, true, scene, view)

    pictures = []
    for place, step in enumerate(shown):
        for title, dots in dots_by_title.items():
            positions = films[title][place]
            dots.set_offsets(positions[:, :2])
            if scene.dim == 3:
                dots.set_3d_properties(positions[:, 2], "z")
        figure.suptitle(f"{true.name}, step {step}", size="medium", parse_math=False)
        with legible(figure):
            canvas.draw()
        figure.set_layout_engine("none")  # so that the axes stand still
        pictures.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))

    palette = pictures[0].quantize(COLOURS, Image.Quantize.FASTOCTREE)
    first, *rest = (
        picture.quantize(palette=palette, dither=Image.Dither.NONE) for picture in pictures
    )
    with atomic_file(path) as draft:
        first.save(
            draft, "GIF", save_all=True, append_images=rest, duration=MILLISECONDS_A_FRAME, loop=0
        )


def _view(box: Box, true: Array, predicted: Array) -> Array:
    """Crop [axis, (lower, upper)] to the particles of both films, but for those that fly off."""
    low, high = true.min(axis=(0, 1)), true.max(axis=(0, 1))
    reach = STRAY * (high - low).max()
    near = np.nan_to_num(predicted).clip(low - reach, high + reach).clip(*box.walls.T)
    low, high = np.minimum(low, near.min(axis=(0, 1))), np.maximum(high, near.max(axis=(0, 1)))
    margin = MARGIN * ((high - low).max() or box.longest_side)
    return np.column_stack([low - margin, high + margin])


def _panel(axes: Any, title: str, true: Trajectory, scene: Scene, view: Array) -> Any:
    """Draw the particles, coloured by their height at the start, and black if prescribed."""
    up = int(np.abs(scene.gravity).argmax()) if any(scene.gravity) else scene.dim - 1
    start, free = true.frame(0), scene.free(true.types)
    colours = colormaps["viridis"](0.25 + 0.75 * Normalize()(start[:, up]))  # none near black
    colours[~free] = 0, 0, 0, 1
    size = np.clip(4000 / len(start), 1.5, 40)
    dots = axes.scatter(*start.T, s=size, c=colours, linewidths=0)
    for axis, (low, high) in zip(AXES, view, strict=False):
        axes.set(**{f"{axis}lim": (low, high), f"{axis}label": axis})
    axes.set_title(title)
    if scene.dim == 3:
        axes.view_init(vertical_axis=AXES[up])
        axes.set_box_aspect(np.diff(view).ravel(), zoom=0.85)
        dots.set_depthshade(False)  # so that a particle keeps its colour
        axes.locator_params(nbins=2)
        axes.tick_params(labelsize=7, pad=0)
    else:
        axes.set_aspect("equal")
    return dots
