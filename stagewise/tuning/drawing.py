"""A search's history as a picture: the scores by trial, by epoch and by each parameter."""

import math
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from stagewise.io.figures import save_figure
from stagewise.tuning.history import History, Trial
from stagewise.tuning.space import Range, Space

ACROSS = 5  # parameters in a row
STYLES: dict[str, dict[str, Any]] = {
    "complete": {"color": "C0", "marker": "o"},
    "pruned": {"color": "0.6", "marker": "x"},
}
BEST: dict[str, Any] = {"color": "C3", "marker": "*", "s": 160, "zorder": 3}


def draw_history(history: History, best: Trial, space: Space, path: Path) -> None:
    name, rows = history.metric.name, math.ceil(len(space) / ACROSS)
    figure = Figure((11, 3.8 + 2.6 * rows), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=[3.8, 2.6 * rows]).flat
    by_trial, by_epoch = top.subplots(1, 2)

    _scatter(by_trial, history, best, lambda it: it.number)
    complete = [it for it in history.trials if it.state == "complete"]
    records = accumulate(
        (it.score or 0.0 for it in complete), max if history.metric.maximise else min
    )
    numbers, scores = [*(it.number for it in complete), len(history.trials) - 1], list(records)
    by_trial.step(numbers, scores + scores[-1:], "C3", where="post", lw=1, label="best so far")
    by_trial.set(xlabel="trial (0 has the values of params.yaml)", ylabel=name)
    top.legend(loc="outside upper center", ncols=4, frameon=False)

    for trial in (it for it in history.trials if it.state != "failed"):
        style: dict[str, Any] = {"color": STYLES[trial.state]["color"], "lw": 1}
        style |= {"color": "C3", "lw": 2, "zorder": 3} if trial is best else {}
        by_epoch.plot(*zip(*trial.curve, strict=True), marker=".", markevery=[-1], **style)
    by_epoch.set(xlabel="epoch", ylabel=f"best {name} so far")
    if max(it.curve[-1][0] for it in complete) > 10:  # the first epochs would flatten the rest
        by_epoch.set_ylim(by_trial.get_ylim())
    by_epoch.grid(alpha=0.3)
    for axes in (by_trial, by_epoch):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    panels = bottom.subplots(rows, min(len(space), ACROSS), sharey=True, squeeze=False)
    for axes, (key, values) in zip(panels.flat, space.items(), strict=False):
        _draw_parameter(axes, history, best, key, values)
    for axes in panels.flat[len(space) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel(name)
    save_figure(figure, path)


def _draw_parameter(
    axes: Axes, history: History, best: Trial, key: str, values: Range | list[Any]
) -> None:
    axes.set_xlabel(key)
    if isinstance(values, list):
        shown = list(dict.fromkeys([*values, *(it.values[key] for it in history.trials)]))
        _scatter(axes, history, best, lambda it: shown.index(it.values[key]))
        axes.set_xticks(range(len(shown)), map(str, shown), parse_math=False)
        axes.set_xlim(-0.5, len(shown) - 0.5)
        return
    # The first trial's value may be a word, such as auto.
    _scatter(axes, history, best, lambda it: _number(it.values[key]))
    if values.log:
        axes.set_xscale("log")
        is_wide = values.high > 200 * values.low
        axes.xaxis.set_major_locator(LogLocator(subs=[1] if is_wide else [1, 3], numticks=6))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif values.whole:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _scatter(axes: Axes, history: History, best: Trial, place: Callable[[Trial], float]) -> None:
    for state, style in STYLES.items():
        if own := [it for it in history.trials if it.state == state]:
            scores = [_number(it.score) for it in own]
            axes.scatter(list(map(place, own)), scores, s=24, label=state, **style)
    axes.scatter(place(best), _number(best.score), label=f"best: trial {best.number}", **BEST)
    axes.grid(alpha=0.3)


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else math.nan
