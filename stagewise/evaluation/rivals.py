"""A task's rival: its scores, which are kept between trainings, and how the model stands to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import UserError, progress, say
from stagewise.core.files import Format
from stagewise.core.metric_files import RIVAL, RIVALS
from stagewise.core.scores import Counts, Formula, Ratio, Rival
from stagewise.pipeline.inputs import inputs_hash, real_dvc_root
from stagewise.training.model_file import MODEL

FORMAT = Format("stagewise.rival", 1)
CACHE = Path(".dvc/tmp/rivals")  # which git ignores, in every project


def rival_results(rival: Rival, units: Sequence[str]) -> tuple[dict[str, Any], list[Counts]]:
    """Fit and score the rival, unless that is done. Returns its choices, and each unit's counts."""
    key = inputs_hash("evaluate", [rival.settings, list(units)], skipped={MODEL})
    path = real_dvc_root() / CACHE / f"{key}.json"
    try:
        kept = FORMAT.read_json(path)
    except (FileNotFoundError, UserError):
        say(f"evaluate: fitting the rival, {rival.name}")
        chosen = rival.fit()
        kept = {"chosen": chosen, "counts": []}
        for unit in progress(units, "rival", len(units), "unit"):
            counts = rival.score(unit)
            kept["counts"].append({name: np.asarray(counts[name]).tolist() for name in counts})
        FORMAT.write_json(path, kept, indent=None)
    return kept["chosen"], [_as_the_rivals(counts) for counts in kept["counts"]]


def rival_metrics(metrics: Mapping[str, Ratio | Formula]) -> dict[str, Ratio | Formula]:
    """Make the same metrics of the rival's counts."""
    return {RIVAL + name: _of_the_rival(metric) for name, metric in metrics.items()}


def _of_the_rival(metric: Ratio | Formula) -> Ratio | Formula:
    if isinstance(metric, Formula):
        return Formula(lambda counts: metric.of(_only_the_rivals(counts)), metric.better)
    above, below = _as_the_rivals(metric.numerator), _as_the_rivals(metric.denominator)
    return Ratio(above, below, metric.better)


def _as_the_rivals(counts: Counts) -> Counts:
    """Prefix the names of counts, and turn those that were stored as lists into arrays."""
    return {
        RIVALS + name: np.asarray(count) if isinstance(count, list) else count
        for name, count in counts.items()
    }


def _only_the_rivals(counts: Counts) -> Counts:
    return {name.removeprefix(RIVALS): counts[name] for name in counts if name.startswith(RIVALS)}
