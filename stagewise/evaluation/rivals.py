"""A task's rival: its scores, which are kept between trainings, and how the model stands to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import UserError, progress, say
from stagewise.core.files import Format
from stagewise.core.metric_files import RIVAL, RIVALS
from stagewise.core.scores import Counts, Formula, Ratio, Rival
from stagewise.pipeline.inputs import inputs_hash, real_project
from stagewise.training.model_file import MODEL

FORMAT = Format("stagewise.rival", 1)
CACHE = Path(".dvc/tmp/rivals")  # which git ignores, in every project


def rival_results(rival: Rival, units: Sequence[str]) -> tuple[dict[str, Any], list[Counts]]:
    """Fit and score the rival, unless that is done. Returns its choices, and each unit's counts."""
    key = inputs_hash("evaluate", [rival.settings, list(units)], skipped={MODEL})
    path = real_project() / CACHE / f"{key}.json"
    try:
        kept = FORMAT.read_json(path)
    except (FileNotFoundError, UserError):
        say(f"evaluate: fitting the rival, {rival.name}")
        chosen = rival.fit()
        counts = [rival.score(unit) for unit in progress(units, "rival", len(units), "unit")]
        plain = [{name: np.asarray(it).tolist() for name, it in own.items()} for own in counts]
        FORMAT.write_json(path, kept := {"chosen": chosen, "counts": plain}, indent=None)
    return kept["chosen"], [
        {RIVALS + name: np.asarray(it) if isinstance(it, list) else it for name, it in own.items()}
        for own in kept["counts"]
    ]


def rival_metrics(metrics: Mapping[str, Ratio | Formula]) -> dict[str, Ratio | Formula]:
    """Make the same metrics of the rival's counts."""

    def theirs(metric: Ratio | Formula) -> Ratio | Formula:
        if isinstance(metric, Formula):
            return Formula(lambda counts: metric.of(_rivals_own(counts)), metric.better)
        parts = metric.numerator, metric.denominator
        above, below = ({RIVALS + name: it for name, it in part.items()} for part in parts)
        return Ratio(above, below, metric.better)

    return {RIVAL + name: theirs(metric) for name, metric in metrics.items()}


def _rivals_own(counts: Counts) -> Counts:
    return {name.removeprefix(RIVALS): it for name, it in counts.items() if name.startswith(RIVALS)}
