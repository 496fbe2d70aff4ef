"""`stagewise tune`: search on validation data, and run the best values as a DVC experiment."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.repo import Repo

from stagewise.core import params
from stagewise.core.console import (
    UserError,
    counted,
    explaining,
    import_extra,
    listed,
    note,
    say,
    warn,
)
from stagewise.core.dvc_yaml import PIPELINE, Stage, overlap
from stagewise.core.metric_files import TRAINING
from stagewise.core.spec import describe
from stagewise.io.tables import save_table
from stagewise.pipeline.fingerprints import FINGERPRINTS, require_fingerprint
from stagewise.pipeline.inputs import inputs_hash, stage_running
from stagewise.pipeline.pins import pinned_versions, require_pinned_library, require_versions
from stagewise.pipeline.programs import dvc
from stagewise.report.experiments import require_experiments, run_experiment
from stagewise.report.revision import HERE, Corrupt, committed, require_project, working_tree
from stagewise.report.staleness import leading_to, read_pipeline
from stagewise.training.checkpoints import claimed, resume_folder
from stagewise.training.devices import choose_devices, keep_freed_memory, share_threads
from stagewise.training.job import Job, load_job, load_sections
from stagewise.training.ranks import World
from stagewise.training.validation import Monitor, valid_metrics
from stagewise.tuning.options import Tune
from stagewise.tuning.search import History, Space, Trial, draw_history, read_space, space_of_flags


def tune(
    flags: Mapping[str, Any], ranges: Sequence[str], out: Path | None, plot: Path, experiment: bool
) -> None:
    """Search. `flags` override the `tune` section, and `ranges` replace its space."""
    if experiment:
        require_experiments()
    else:
        require_project()
    require_pinned_library(HERE)
    import_extra("optuna", "tune")
    for flag, path, suffix in (("--plot", plot, ".png"), ("--out", out, ".csv")):
        if path and path.suffix.lower() != suffix:
            raise UserError(f"{flag} {path}: name a file that ends in {suffix}")
    given = {name: value for name, value in flags.items() if value is not None}
    settings = params.check(Tune, params.load("tune", Tune).model_dump() | given, "--")
    space = _space(settings, ranges)

    try:
        _, _, train = stage_running("train")
        _prepare_inputs(train)
        _require_fingerprinted_code(train)
        job = load_job()
        metric = _metric(settings, job)
        key = _search_key(train, [job.identity(), repr(sorted(space.items())), metric.name])
        history = _search(job, space, metric, settings.trials, key)
        _list_trials(history, space, out)
        best = _name_best(history, space, plot)
        if experiment:
            _run_best(f"tune-{key[:4]}-{best.number}", best, metric)
    except Corrupt as error:
        raise UserError(str(error).replace("`", "")) from None


def _space(settings: Tune, ranges: Sequence[str]) -> Space:
    """Take the space from the flags, or else from params.yaml, or else from the task."""
    sections, task = load_sections(), params.load_project().task
    if ranges:
        return space_of_flags(ranges, sections)
    if settings.space:
        return read_space(settings.space, "params.yaml: tune.space: ", sections)
    where = f"stages/{task}/project.py: search_space: "
    return read_space(describe(task).search_space, where, sections)


def _metric(settings: Tune, job: Job) -> Monitor:
    name = settings.metric or job.options.checkpoints or "valid_loss"
    known = valid_metrics(job.task)
    if name not in known:
        raise UserError(
            f"tune cannot judge by {name!r}: choose a metric of validation, from {', '.join(known)}"
        )
    return Monitor(name, known[name].better == "higher")


def _prepare_inputs(train: Stage) -> None:
    """Run the stages before train, `fingerprint` among them, if an input of one has changed.

    Only their inputs are checked, as `dvc repro` would also hash their outputs, and so the test.
    """
    declared = read_pipeline(working_tree()).declared
    needed = {name for dep in train.deps for name in leading_to(dep, declared)}
    names = [name for name in declared if name in needed]
    stale = []
    with explaining(PIPELINE, "DVC cannot check it", DvcException), Repo() as repo, repo.lock:
        for name in names:
            stage = repo.stage.get_target(name)
            has_outputs = all(path.exists() for path in declared[name].outs)
            if not has_outputs or stage.changed_stage() or stage.changed_deps():
                stale.append(name)
    if stale:
        say(f"tune: bringing the data up to date, from {stale[0]} on")
        if not dvc(HERE, "repro", *names):
            raise UserError(f"the data stages failed ({listed(names, 8)}), so no trial has run")


def _require_fingerprinted_code(train: Stage) -> None:
    """Refuse other code or packages than the fingerprint lists, which the search's key follows."""
    require_fingerprint(HERE, train)
    for path in train.deps:
        if path.parent == FINGERPRINTS:
            require_versions(Path(), pinned_versions(path.read_text(encoding="utf-8")))


def _search_key(train: Stage, settings: Any) -> str:
    """Hash the settings, train's code and fingerprint, and what dvc.lock says of its data."""
    # dvc.lock has one hash for all the fingerprints, which would change with a plot's code too.
    data = {
        path: hashed.md5
        for path, hashed in read_pipeline(working_tree()).outs.items()
        if path != FINGERPRINTS and any(overlap(path, dep) for dep in train.deps)
    }
    data_files = {file for path in data for file in (path, *path.rglob("*"))}
    hashes = {str(path): md5 for path, md5 in data.items()}
    return inputs_hash("train", [settings, hashes], skipped=data_files)


def _search(job: Job, space: Space, metric: Monitor, count: int, key: str) -> History:
    # Lightning takes seconds to import, for which no mistake should wait.
    from stagewise.tuning.trials import run_trials

    keep_freed_memory()
    share_threads(job.runtime, 1)
    devices = choose_devices(job.runtime)
    world = World(devices[:1])
    if len(devices) > 1 or job.runtime.launcher:
        note("trials run in this one process, on one device; the experiment uses all")

    with claimed(resume_folder(job.runtime.checkpoints_path, f"tune-{key}")) as checkpoints:
        started = time.monotonic()
        history = History(checkpoints.folder / "trials.json", metric)
        done = len(history.trials)
        resumed = f"; {done:,} are done already" if done else ""
        say(f"tune: {counted(count, 'trial')} on {world}, judged by {metric.name}{resumed}")
        run_trials(job, world, space, history, count)

    if new := history.trials[done:]:
        pruned = sum(trial.state == "pruned" for trial in new)
        training = sum(trial.seconds for trial in new)
        say(
            f"tune: {counted(len(new), 'trial')} ({pruned:,} pruned) took "
            f"{time.monotonic() - started:,.0f} s, and trained for {training:,.0f} s"
        )
    return history


def _list_trials(history: History, space: Space, out: Path | None) -> None:
    rows = []
    for trial in history.trials:
        outcome = [trial.state, trial.score, trial.epochs or None, round(trial.seconds, 2)]
        rows.append([trial.number, *outcome, *(trial.values[key] for key in space)])
    save_table(out, ["trial", "state", history.metric.name, "epochs", "seconds", *space], rows)


def _name_best(history: History, space: Space, plot: Path) -> Trial:
    name, first, best = history.metric.name, history.trials[0], history.best
    if not best:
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
