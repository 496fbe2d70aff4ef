"""An evaluation's pictures: charts for git to track, and samples, which by default it must not."""

from collections.abc import Iterable
from pathlib import Path

from stagewise.core.console import listed, say
from stagewise.core.files import atomic_folder
from stagewise.core.metric_files import PLOTS, PRIVATE, SAMPLES, Disclosure
from stagewise.core.scores import Evaluation, Ratio
from stagewise.evaluation.privacy import declared_stage, public_names
from stagewise.evaluation.samples import save_samples
from stagewise.evaluation.testing import Scores
from stagewise.io.tables import save_table

KEY = "unit_names.csv"
MOST_LABELS = 40


def save_pictures(evaluation: Evaluation, scores: Scores, disclosure: Disclosure) -> None:
    """Draw the charts and the samples, and write the samples' rows and the units' real names."""
    with atomic_folder(PLOTS) as plots, atomic_folder(PRIVATE) as private:
        evaluation.draw(scores.totals, private if disclosure == "hidden" else plots)
        drawn = sorted(path.name for folder in (plots, private) for path in folder.iterdir())
        if draw_charts := getattr(evaluation, "draw_charts", None):
            draw_charts(scores.totals, plots)
        stage, names = declared_stage(), public_names(evaluation.units, disclosure)
        if stage and PLOTS in stage.outs and not any(plots.iterdir()):  # git keeps no empty folder
            _draw_units(scores, [names[unit] for unit in evaluation.units], plots / "units.png")
        save_table(private / KEY, ["unit", "name"], zip(names.values(), names, strict=True))
        save_samples(scores.samples, private / SAMPLES.name)
        kept = sorted(path.name for path in private.iterdir())

    if disclosure == "hidden":
        say(f"evaluate: {listed(kept)} → {PRIVATE}, which stays out of git and pull requests")
    elif drawn:
        say(f"evaluate: {listed(drawn)}, with test samples → {PLOTS}, which git tracks")


def _draw_units(scores: Scores, units: Iterable[str], path: Path) -> None:
    """Draw how the main metric varies among the test units."""
    from stagewise.io.figures import chart  # matplotlib takes a second to import

    metric, counts = scores.metrics[scores.main], scores.counts
    title, label = "Each test unit", "one unit"
    if not isinstance(metric, Ratio):  # which need not have a value for one unit
        counts = [
            {name: total - unit[name] for name, total in scores.totals.items()} for unit in counts
        ]
        title, label = "The test without each unit", "all units but this one"
    values = zip(map(metric.of, counts), units, strict=True)
    ranked = sorted((value, unit) for value, unit in values if value is not None)
    with chart(path, (6.5, 4), f"{title}, from the lowest to the highest") as axes:
        axes.plot([value for value, _ in ranked], "o", markersize=4, label=label)
        if (overall := scores.values[scores.main]) is not None:
            axes.axhline(overall, color="0.5", linestyle="--", label="all units together")
        names = [unit for _, unit in ranked] if len(ranked) <= MOST_LABELS else []
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=7, parse_math=False)
        axes.set_ylabel(scores.main, parse_math=False)
        axes.legend()
