"""DVC experiments in a temporary copy of the project, and `stagewise seeds`, which runs some."""

from collections.abc import Mapping
from pathlib import Path

from stagewise.core import params
from stagewise.core.console import Question, UserError, listed, say
from stagewise.core.dvc_yaml import PARAMS, PIPELINE, differing, flat, overlap
from stagewise.pipeline.programs import dvc, git, has_identity
from stagewise.report.groups import from_training_on, other_seeds, seed_of, spread_of, unsound
from stagewise.report.markup import code, table
from stagewise.report.overrides import overrides, require_overridable, with_overrides
from stagewise.report.preparation import Unchanged, prepare_data
from stagewise.report.results import (
    SEEDS,
    Side,
    read_side,
    save_spread,
)
from stagewise.report.revision import (
    HERE,
    Corrupt,
    Revision,
    committed,
    experiments,
    require_project,
    working_tree,
)
from stagewise.report.staleness import Pipeline, read_pipeline

IF_STOPPED = f"{SEEDS} is as it was; seeds that finished will not train again"


def require_experiments() -> None:
    require_project()
    if not has_identity(HERE):
        raise UserError("experiments are git commits; set git's user.name and user.email first")
    require_overridable(params.read())
    pipeline = read_pipeline(working_tree())
    for name in from_training_on(pipeline):
        if pipeline.declared[name].frozen:
            cause = f"{PIPELINE}: {name} is frozen, so an experiment would repeat its old result"
            raise Question(cause, {"to run it": f"run `dvc unfreeze {name}`"})


def run_experiment(name: str, values: Mapping[str, object]) -> Revision | None:
    """Run with these parameters, in place of any experiment of that name. A failure gives None."""
    workspace, start = working_tree(), git(HERE, "rev-parse", "HEAD")
    present, ref = workspace.mapping(PARAMS), f"refs/exps/{start[:2]}/{start[2:]}/{name}"
    wanted = with_overrides(present, values)
    flags = [f"--set-param={override}" for override in overrides(present, wanted)]
    flags += [f"--copy-paths={path}" for path in _unknown_to_git(read_pipeline(workspace))]
    git(HERE, "update-ref", "-d", ref)  # DVC's --force would do so too, but rerun every stage
    command = "--wait-for-lock", "exp", "run", "--temp", "--no-hydra", f"--name={name}"
    if not dvc(HERE, *command, *flags):
        return None
    experiment = committed(ref, name)
    if changed := differing(flat(wanted), flat(experiment.mapping(PARAMS))):
        raise UserError(f"the experiment {name} ran with another {listed(changed)} than was meant")
    return experiment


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
    try:
        require_experiments()
        pipeline = read_pipeline(working_tree())
        if not (seeded := from_training_on(pipeline)):
            raise UserError(f"{PIPELINE}: no stage has `seed` among its params, so none reruns")
        snapshot = Unchanged(seeded)
        own = params.load_project().seed
        prepare_data(seeded, "seeds")
        runs = _gather_seeds(count, own, snapshot)
    except Corrupt as error:
        raise UserError(str(error).replace("`", "")) from None

    spread = spread_of(runs)
    save_spread(spread)

    rows = []
    for name, series in spread.values.items():
        lowest, highest = f"{min(series):.4g}", f"{max(series):.4g}"
        rows.append([code(name), lowest, highest, f"{spread.deviation(name):.2g}"])
    print(table([["metric", "lowest", "highest", "standard deviation"], *rows], right=[1, 2, 3]))
    say(f"seeds: {len(runs)} seeds → {SEEDS}; commit it, and `report` allows for them")


def _gather_seeds(count: int, own: int, snapshot: Unchanged) -> list[Side]:
    """Take all other seeds that git has of the working tree's setting, and train any more."""
    runs: dict[int, Side] = {}

    def add_seeds_like(side: Side) -> None:
        for run in other_seeds(side):
            if seed_of(run) != own:
                runs.setdefault(seed_of(run), run)
                say(f"seeds: seed {seed_of(run)} has run already, as {run.revision.name}")

    workspace = read_side(working_tree())
    add_seeds_like(workspace)
    is_identified, seed = not unsound(workspace), own
    while len(runs) < count:
        seed = (seed + 1) % 2**32
        if seed in runs:
            continue
        say(f"seeds: seed {seed}, {len(runs) + 1} of {count}")
        runs[seed] = read_side(_train(seed, snapshot))
        if cause := unsound(runs[seed]):
            raise UserError(f"seed {seed} cannot count, as it is {cause}".replace("`", ""))
        if not is_identified:  # only a run shows the hashes of a setting that had not run
            add_seeds_like(runs[seed])
            is_identified = True
    snapshot.require(IF_STOPPED)
    return list(runs.values())


def _train(seed: int, snapshot: Unchanged) -> Revision:
    name, attempt = f"spread-seed-{seed}", 1
    taken = {experiment.name for experiment in experiments()}
    while name in taken:  # by a seed of another setting, which is to stay
        attempt += 1
        name = f"spread{attempt}-seed-{seed}"
    snapshot.require(IF_STOPPED)
    experiment = run_experiment(name, {"seed": seed})
    snapshot.require(IF_STOPPED)
    if not experiment:
        raise UserError(f"the experiment {name} failed, and {IF_STOPPED}")
    return experiment
