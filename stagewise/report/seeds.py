"""`stagewise seeds`: the same training with other seeds, as DVC experiments."""

from stagewise.core import params
from stagewise.core.console import UserError, say
from stagewise.report.experiments import require_experiments, run_experiment
from stagewise.report.markup import code, table
from stagewise.report.sides.locked import Pipeline, read_pipeline
from stagewise.report.sides.results import Results, read_results
from stagewise.report.sides.revision import Corrupt, committed, working_tree
from stagewise.report.sides.spread import SEEDS, Spread, save_spread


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


def _train(seed: int, pipeline: Pipeline) -> Results:
    if not run_experiment(name := f"spread-seed-{seed}", {"seed": seed}, pipeline):
        raise UserError(
            f"the experiment {name} failed, and {SEEDS} is as it was; seeds that finished will "
            "not train again"
        )
    return read_results(committed(name))
