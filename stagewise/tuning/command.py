"""`stagewise tune`: search on validation data, and run the best values as a DVC experiment."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stagewise.core import params
from stagewise.core.console import UserError, counted, import_extra, note, say, warn
from stagewise.core.metric_files import TRAINING
from stagewise.core.spec import describe
from stagewise.io.tables import save_table
from stagewise.report.experiments import require_experiments, run_experiment
from stagewise.report.revision import Corrupt, committed, require_project, working_tree
from stagewise.report.staleness import read_pipeline
from stagewise.training.checkpoints import claimed, resume_folder
from stagewise.training.devices import choose_devices, keep_freed_memory, share_threads
from stagewise.training.job import Job, load_job, load_sections
from stagewise.training.ranks import World
from stagewise.training.validation import Monitor, valid_metrics
from stagewise.tuning.drawing import draw_history
from stagewise.tuning.history import History, Trial
from stagewise.tuning.inputs import prepare_data, search_key
from stagewise.tuning.options import Tune
from stagewise.tuning.space import Space, read_space, space_of_flags


def tune(
    flags: Mapping[str, Any], ranges: Sequence[str], out: Path | None, plot: Path, experiment: bool
) -> None:
    require_experiments() if experiment else require_project()
    import_extra("optuna", "tune")
    for name, path, suffix in (("--plot", plot, ".png"), ("--out", out, ".csv")):
        if path and path.suffix.lower() != suffix:
            raise UserError(f"{name} {path}: name a file that ends in {suffix}")
    given = {name: it for name, it in flags.items() if it is not None}
    settings = params.check(Tune, params.load("tune", Tune).model_dump() | given, "--")
    space = _space(settings, ranges)
    try:
        prepare_data()
        metric = _metric(settings, job := load_job())
        key = search_key([job.identity(), repr(sorted(space.items())), metric.name])
        history = _search(job, space, metric, settings.trials, key)
        best = _conclude(history, space, out, plot)
        if experiment:
            _run_best(f"tune-{key[:4]}-{best.number}", best, metric)
    except Corrupt as error:
        raise UserError(str(error).replace("`", "")) from None


def _space(settings: Tune, ranges: Sequence[str]) -> Space:
    sections, task = load_sections(), params.load_project().task
    if ranges:
        return space_of_flags(ranges, sections)
    if settings.space:
        return read_space(settings.space, "params.yaml: tune.space: ", sections)
    where = f"stages/{task}/project.py: search_space: "
    return read_space(describe(task).search_space, where, sections)


def _metric(settings: Tune, job: Job) -> Monitor:
    name, known = (
        settings.metric or job.options.checkpoints or "valid_loss",
        valid_metrics(job.task),
    )
    if name not in known:
        raise UserError(
            f"tune cannot judge by {name!r}: choose a metric of validation, from {', '.join(known)}"
        )
    return Monitor(name, known[name].better == "higher")


def _search(job: Job, space: Space, metric: Monitor, count: int, key: str) -> History:
    from stagewise.tuning.trials import (
        search,  # Lightning takes seconds, which no mistake should wait
    )

    keep_freed_memory()
    share_threads(job.runtime, 1)
    world = World((devices := choose_devices(job.runtime))[:1])
    if len(devices) > 1 or job.runtime.launcher:
        note("trials run in this one process, on one device; the experiment uses all")
    with claimed(resume_folder(job.runtime.checkpoints_path, f"tune-{key}")) as place:
        history, started = History(place.folder / "trials.json", metric), time.monotonic()
        before = len(history.trials)
        resumed = f"; {before:,} are done already" if before else ""
        say(f"tune: {counted(count, 'trial')} on {world}, judged by {metric.name}{resumed}")
        search(job, world, space, history, count)
    if new := history.trials[before:]:
        pruned, training = sum(it.state == "pruned" for it in new), sum(it.seconds for it in new)
        say(
            f"tune: {counted(len(new), 'trial')} ({pruned:,} pruned) took "
            f"{time.monotonic() - started:,.0f} s, and trained for {training:,.0f} s"
        )
    return history


def _conclude(history: History, space: Space, out: Path | None, plot: Path) -> Trial:
    """List and draw the trials, and name the best."""
    name, first = history.metric.name, history.trials[0]
    rows = (
        [it.number, it.state, it.score, it.curve[-1][0] if it.curve else None, round(it.seconds, 2)]
        + [it.values[key] for key in space]
        for it in history.trials
    )
    save_table(out, ["trial", "state", name, "epochs", "seconds", *space], rows)
    if not (best := history.best):
        raise UserError("every trial failed; try other ranges, such as a lower train.lr")
    draw_history(history, best, space, plot)
    if best is first:
        say(f"tune: no trial beat the values of params.yaml, with {name} {best.score:.5g} → {plot}")
    else:
        before = f", against {first.score:.5g} for params.yaml" if first.score is not None else ""
        say(f"tune: trial {best.number} is best, with {name} {best.score:.5g}{before} → {plot}")
        note("the best of many validation scores is partly luck; only the test can confirm a gain")
    return best


def _run_best(name: str, best: Trial, metric: Monitor) -> None:
    say(f"tune: running trial {best.number} as the experiment {name}, which is also tested")
    if not run_experiment(name, best.values, read_pipeline(working_tree())):
        raise UserError(f"the experiment {name} failed; the trials are kept, so run tune again")
    score = committed(name).mapping(TRAINING).get(metric.name)
    if not math.isclose(score or 0, best.score or 0, rel_tol=1e-4, abs_tol=1e-6):
        warn(
            f"{name} has {metric.name} {score}, and its trial had {best.score:.6g}. On a GPU or "
            "with several devices, a training need not repeat"
        )
    say(f"tune: next, `stagewise report --head {name}`, and `dvc exp apply {name}` to keep it")
