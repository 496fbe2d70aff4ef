"""Drawing a field with points on it."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from stages.formats.pictures import save_figure
from stages.xpoint.frame import Array, Frame, Grid

PANEL_INCHES = 4.6


def field_figure(
    grid: Grid, panels: int, inches: float = PANEL_INCHES
) -> tuple[Figure, list[Axes]]:
    """Panels to scale, in a row, or in a column if they are wide."""
    width, height = np.abs(np.multiply(grid.shape, grid.spacing))
    aspect = float(np.clip(height / width, 0.25, 1.6))
    rows, columns = (panels, 1) if aspect < 0.6 else (1, panels)
    inches *= 1.6 if aspect < 0.6 else 1
    layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06)  # room for markers on the edge
    figure = Figure((columns * inches, rows * (inches * aspect + 0.3) + 1), layout=layout)
    axes = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel().tolist()
    for panel in axes:
        panel.set(xlabel="x", ylabel="y", box_aspect=aspect)
        panel.label_outer()
    return figure, axes


def draw_field(axes: Axes, grid: Grid, psi: Array, jz: Array, strongest: float) -> None:
    """Field lines, which are contours of ψ, over Jz in colour."""
    (x0, y0), (x1, y1) = grid.coordinates(np.array([(0, 0), grid.shape]) - 0.5)
    limits: dict[str, Any] = {"vmin": -strongest, "vmax": strongest, "extent": (x0, x1, y0, y1)}
    axes.imshow(jz.T, cmap="RdBu_r", origin="lower", aspect="auto", alpha=0.55, **limits)
    if np.ptp(psi):
        # Spaced mostly by area, so that a coil's deep well does not take all the lines.
        shares = np.linspace(0, 1, 16)[1:-1]
        levels = np.unique(
            0.8 * np.quantile(psi, shares) + 0.2 * (psi.min() + np.ptp(psi) * shares)
        )
        lines: dict[str, Any] = {"colors": "0.3", "linewidths": 0.5, "linestyles": "solid"}
        axes.contour(grid.axis(0), grid.axis(1), psi.T, levels, **lines)
    axes.set(xlim=sorted((x0, x1)), ylim=sorted((y0, y1)))


def colour_range(jz: Array) -> float:
    return float(np.quantile(np.abs(jz), 0.995)) or 1.0


def mark(axes: Axes, grid: Grid, points: Array, label: str, marker: str, colour: str) -> None:
    x, y = grid.coordinates(points).T
    style: dict[str, Any] = {"markersize": 8, "markeredgewidth": 1.8, "fillstyle": "none"}
    axes.plot(x, y, marker, color=colour, label=label, clip_on=False, in_layout=False, **style)


def plot_points(frame: Frame, points: dict[str, Array], path: Path) -> None:
    figure, (axes,) = field_figure(frame.grid, 1, inches=6.5)
    draw_field(axes, frame.grid, frame.psi, frame.jz, colour_range(frame.jz))
    for kind, indices in points.items():
        colour = {"X": "black", "O": "#007a4d"}[kind]
        mark(axes, frame.grid, indices, f"{kind}-points: {len(indices)}", kind.lower(), colour)
    axes.set_title(
        f"{frame_title(frame)}\nlines: ψ, colour: Jz (red is positive)", parse_math=False
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save_figure(figure, path)


def frame_title(frame: Frame) -> str:
    when = f"frame {frame.number}" if np.isnan(frame.time) else f"t = {frame.time:.5g}"
    return f"{frame.file}, {when}"
