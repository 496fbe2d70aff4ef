"""Cross-validation's results: what each fold's test counted, and the metrics of all together."""

import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import UserError, say
from stagewise.core.dvc_files import file_md5, folder_md5
from stagewise.core.files import Format, atomic_folder, write_text
from stagewise.core.fold_paths import COUNTS, FOLD, TEST, in_fold
from stagewise.core.metric_files import (
    FOLD_COLUMN,
    POOLED,
    POOLED_FORMAT,
    POOLED_FROM,
    SAMPLES,
    TRAINING,
    names_digest,
)
from stagewise.core.scores import Counts, Evaluation, FoldCounts, nested
from stagewise.evaluation.privacy import public_names
from stagewise.evaluation.samples import save_samples
from stagewise.evaluation.testing import (
    Scores,
    all_metrics,
    headline,
    main_metric,
    metric_entries,
    require_finite,
    rounded_values,
    say_standing,
    unit_rows,
)
from stagewise.io.tables import write_table
from stagewise.pipeline.inputs import inputs_hash

FORMAT = Format("stagewise.fold", 1)


def save_fold(evaluation: Evaluation, scores: Scores, debug: str | None) -> None:
    """Keep what this fold's test counted, for the stage that pools the folds."""
    counts = [{name: np.asarray(unit[name]).tolist() for name in unit} for unit in scores.counts]
    contents = {
        "inputs": inputs_hash("evaluate", None),  # so that an edit to a metric pools them anew
        "fingerprint": evaluation.fingerprint,
        "debug": debug,
        "main": rounded_values(scores)[scores.main],
        "terms": evaluation.terms() if hasattr(evaluation, "terms") else {},
        "units": dict(zip(map(str, evaluation.units), counts, strict=True)),
    }
    with atomic_folder(in_fold(Path(TEST))) as folder:
        FORMAT.write_json(folder / COUNTS, contents, indent=None)
        save_samples(scores.samples, folder / SAMPLES.name)
    say(f"evaluate: fold {FOLD} has {headline(evaluation, scores)}")


def save_pooled(evaluation: Evaluation, folds: Sequence[int]) -> None:
    """Write the metrics of all folds' tests together, as any one fold's evaluation defines them."""
    stored = {fold: FORMAT.read_json(in_fold(Path(TEST), fold) / COUNTS) for fold in folds}
    scores = _pooled_scores(evaluation, list(stored.values()))
    units = [(fold, unit) for fold in folds for unit in stored[fold]["units"]]
    rows = unit_rows(evaluation, scores)
    for row, (fold, _) in zip(rows, units, strict=True):
        row[FOLD_COLUMN] = fold

    names = [f"{fold}/{unit}" for fold, unit in units]
    public, table = public_names(names, "hidden"), io.StringIO()
    named_rows = ([public[name], *row.values()] for name, row in zip(names, rows, strict=True))
    write_table(table, ["unit", *rows[0]], named_rows)
    fingerprints = json.dumps([stored[fold]["fingerprint"] for fold in folds], default=str)
    described = {
        **POOLED_FORMAT.stamp,
        "main": scores.main,
        "fingerprint": hashlib.sha256(fingerprints.encode()).hexdigest()[:16],
        "checksums": list(evaluation.checksums),
        "samples": [{"disclosure": "hidden", "names": names_digest(names)}],
        "folds": [_summary(fold, stored[fold]) for fold in folds],
        "metrics": metric_entries(evaluation, scores),
        "units": table.getvalue().splitlines(),
    }
    # In a list, the description stays out of DVC's tables.
    contents = nested({**rounded_values(scores), POOLED_FROM: [described]})
    write_text(POOLED, json.dumps(contents, indent=1) + "\n")

    each = ", ".join(json.dumps(stored[fold]["main"]) for fold in folds)
    say(f"folds: {headline(evaluation, scores)} → {POOLED}; {scores.main} by fold {each}")
    say_standing("folds", described, rows)


def _pooled_scores(evaluation: Evaluation, stored: Sequence[dict[str, Any]]) -> Scores:
    folds = []
    for fold in stored:
        units = fold["units"].values()
        counts = [{name: np.array(unit[name])[()] for name in unit} for unit in units]
        folds.append(FoldCounts(fold["terms"], counts))
    pooling = getattr(type(evaluation), "pooled", Evaluation.pooled)
    pooled = _with_common_shapes(pooling(evaluation, folds))
    scores = Scores(main_metric(evaluation), all_metrics(evaluation), pooled, seconds=0)
    try:
        require_finite(scores.values, "the folds together")
    except KeyError as error:
        raise UserError(
            f"the count {error} has another shape in each fold, and so cannot be added up; give "
            "it one shape, or give the task's evaluation a method `pooled`"
        ) from None
    return scores


def _with_common_shapes(units: Sequence[Counts]) -> list[Counts]:
    """Leave out the arrays that cannot be added up, such as a curve of a fold's own length."""
    names = [
        name
        for name, first in units[0].items()
        if all(name in unit and np.shape(unit[name]) == np.shape(first) for unit in units)
    ]
    return [{name: unit[name] for name in names} for unit in units]


def _summary(fold: int, stored: dict[str, Any]) -> dict[str, Any]:
    """Sum a fold up. By DVC's hash of its test, a report sees whether that has been run again."""
    test = in_fold(Path(TEST), fold)
    training = json.loads(in_fold(TRAINING, fold).read_bytes())
    return {
        "fold": fold,
        "main": stored["main"],
        "debug": stored["debug"],
        "weights_sha256": training["weights_sha256"],
        "md5": folder_md5({path.name: file_md5(path) for path in test.glob("[!.]*")}),
    }
