"""`stagewise seeds`: the same training with other seeds, as DVC experiments."""

from pathlib import Path

from stages import params
from stages.console import UserError, say
from stages.formats.programs import dvc, git, has_identity
from stages.pipeline.dvc_yaml import overlap
from stages.report.markup import code, table
from stages.report.sides.locked import Pipeline, read_pipeline
from stages.report.sides.results import Results, read_results
from stages.report.sides.revision import HERE, Corrupt, committed, require_project, working_tree
from stages.report.sides.spread import SEEDS, Spread, save_spread


def measure_spread(count: int) -> None:
    require_project()
    if not has_identity(HERE):
        raise UserError("experiments are git commits; set git's user.name and user.email first")
    first = params.load_project().seed + 1
    seeds = [seed % 2**32 for seed in range(first, first + count)]
    try:
        pipeline = read_pipeline(working_tree())
        copies = [f"--copy-paths={path}" for path in _unknown_to_git(pipeline)]
        runs = []
        for place, seed in enumerate(seeds, 1):
            say(f"seeds: seed {seed}, {place} of {count}")
            runs.append(_train(seed, copies))
    except Corrupt as error:
        raise UserError(str(error).replace("`", "")) from None

    values = {
        name: [float(f"{value:.6g}") for run in runs if (value := run.value(name)) is not None]
        for name in runs[0].metrics
    }
    settings = {key: value for key, value in pipeline.params.items() if key != "seed"}
    spread = Spread(seeds, {name: its for name, its in values.items() if len(its) > 1}, settings)
    save_spread(spread)
    rows = [
        [code(name), f"{min(its):.4g}", f"{max(its):.4g}", f"{spread.deviation(name):.2g}"]
        for name, its in spread.values.items()
    ]
    print(table([["metric", "lowest", "highest", "standard deviation"], *rows], right=[1, 2, 3]))
    say(f"seeds: {count} seeds → {SEEDS}; commit it, and `report` allows for them")


def _train(seed: int, copies: list[str]) -> Results:
    """Train in a temporary copy, so that the workspace keeps its own model and metrics."""
    name = f"spread-seed-{seed}"
    # DVC's --force would replace an earlier experiment too, but rerun every stage.
    start = git(HERE, "rev-parse", "HEAD")
    git(HERE, "update-ref", "-d", f"refs/exps/{start[:2]}/{start[2:]}/{name}")
    flags = "--temp", f"--name={name}", f"--set-param=seed={seed}", *copies
    if not dvc(HERE, "--wait-for-lock", "exp", "run", *flags):
        raise UserError(
            f"the experiment {name} failed, and {SEEDS} is as it was; seeds that finished will "
            "not train again"
        )
    return read_results(committed(name))


def _unknown_to_git(pipeline: Pipeline) -> list[Path]:
    """List the inputs inside the project that a temporary copy would lack."""
    stages = pipeline.declared.values()
    made = [out for stage in stages for out in stage.outs]
    given = {dep for it in stages for dep in it.deps if not any(overlap(dep, out) for out in made)}
    inputs = [dep for dep in given if not Path(f"{dep}.dvc").exists()]
    untracked = git(HERE, "ls-files", "-z", "--others", "--directory").split("\0")[:-1]
    return [path for path in map(Path, untracked) if any(overlap(path, dep) for dep in inputs)]
