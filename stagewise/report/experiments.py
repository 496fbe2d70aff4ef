"""DVC experiments in a temporary copy of the project, and `stagewise seeds`, which runs some."""

import json
from collections.abc import Mapping
from pathlib import Path

from stagewise.core import params
from stagewise.core.console import UserError, say
from stagewise.core.dvc_yaml import overlap
from stagewise.pipeline.programs import dvc, git, has_identity
from stagewise.report.markup import code, table
from stagewise.report.results import SEEDS, Results, Spread, read_results, save_spread
from stagewise.report.revision import HERE, Corrupt, committed, require_project, working_tree
from stagewise.report.staleness import Pipeline, read_pipeline


def require_experiments() -> None:
    require_project()
    if not has_identity(HERE):
        raise UserError("experiments are git commits; set git's user.name and user.email first")


def run_experiment(name: str, values: Mapping[str, object], pipeline: Pipeline) -> bool:
    """Run with these parameters, in place of any experiment of that name. Tell whether it ran."""
    # DVC's --force would replace an earlier experiment too, but rerun every stage.
    start = git(HERE, "rev-parse", "HEAD")
    git(HERE, "update-ref", "-d", f"refs/exps/{start[:2]}/{start[2:]}/{name}")
    flags = [f"--set-param=++{key}={json.dumps(value)}" for key, value in values.items()]
    flags += [f"--copy-paths={path}" for path in _unknown_to_git(pipeline)]
    return dvc(HERE, "--wait-for-lock", "exp", "run", "--temp", f"--name={name}", *flags)


def _unknown_to_git(pipeline: Pipeline) -> list[Path]:
    """List the inputs inside the project that a temporary copy would lack."""
    stages = pipeline.declared.values()
    made = [out for stage in stages for out in stage.outs]
    deps = {dep for stage in stages for dep in stage.deps}
    given = {dep for dep in deps if not any(overlap(dep, out) for out in made)}
    inputs = [dep for dep in given if not Path(f"{dep}.dvc").exists()]
    untracked = git(HERE, "ls-files", "-z", "--others", "--directory").split("\0")[:-1]
    return [path for path in map(Path, untracked) if any(overlap(path, dep) for dep in inputs)]


def measure_spread(count: int) -> None:
    require_experiments()
    first = params.load_project().seed + 1
    seeds = [seed % 2**32 for seed in range(first, first + count)]
    try:
        pipeline = read_pipeline(working_tree())
        runs = []
        for place, seed in enumerate(seeds, 1):
            say(f"seeds: seed {seed}, {place} of {count}")
            runs.append(_train(seed, pipeline))
    except Corrupt as error:
        raise UserError(str(error).replace("`", "")) from None

    values = {}
    for name in runs[0].metrics:
        measured = [run.value(name) for run in runs]
        rounded = [float(f"{value:.6g}") for value in measured if value is not None]
        if len(rounded) > 1:
            values[name] = rounded
    settings = {key: value for key, value in pipeline.params.items() if key != "seed"}
    spread = Spread(seeds, values, settings)
    save_spread(spread)

    rows = []
    for name, series in values.items():
        lowest, highest = f"{min(series):.4g}", f"{max(series):.4g}"
        rows.append([code(name), lowest, highest, f"{spread.deviation(name):.2g}"])
    print(table([["metric", "lowest", "highest", "standard deviation"], *rows], right=[1, 2, 3]))
    say(f"seeds: {count} seeds → {SEEDS}; commit it, and `report` allows for them")


def _train(seed: int, pipeline: Pipeline) -> Results:
    if not run_experiment(name := f"spread-seed-{seed}", {"seed": seed}, pipeline):
        raise UserError(
            f"the experiment {name} failed, and {SEEDS} is as it was; seeds that finished will "
            "not train again"
        )
    return read_results(committed(name))
