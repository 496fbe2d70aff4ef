"""How often the check fails an equal model, and passes one that is five points worse.

Give the folder that `python -m benchmarks.retraining FOLDER SEEDS` has filled. An equal model is
another seed's. A worse one is trained with a handicap, and since no handicap costs exactly five
points, its scores are all moved by what its mean loss lacks or exceeds. The folds' trainings are
independent, so a side with folds may take each fold from any seed.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import numpy as np

from benchmarks.retraining import FOLDS, SETS
from stagewise.core.metric_files import FOLD_COLUMN, POSITION
from stagewise.core.scores import Ratio
from stagewise.core.spec import stock_spec
from stagewise.report.comparison import Comparison
from stagewise.report.results import Results, Side, read_results
from stagewise.report.revision import Revision

LOSS = 0.05
COMBINATIONS = 500  # of the folds' seeds, for each draw

Tests = tuple[Results, ...]  # of one side: the model's own, and then any pooled folds
Pair = tuple[Tests, Tests]
Run = tuple[Results, list[Results]]  # the model's own test, and each fold's


def read_run(folder: Path, task: str) -> Run:
    """Read the tests, with the main metric and its baseline alone, and the task's tolerance."""
    files = {Path("metrics", path.name): path.read_bytes for path in folder.iterdir()}
    own = read_results(Revision(folder.name, files, {}, folder, None))
    baseline = own.baselines[own.main]
    metrics = {name: own.metrics[name] for name in (own.main, baseline)}
    own = replace(own, metrics=metrics, baselines={own.main: baseline}, former_names={})
    own = replace(
        own, tolerance=stock_spec(task).sections()["evaluate"]().model_dump()["tolerance"]
    )
    folds = []
    for fold in FOLDS:
        units = json.loads((folder / f"{fold}.json").read_bytes())["units"].values()
        plain = [name for name in own.counts if name in next(iter(units))]
        counts = {name: np.array([unit[name] for unit in units], float) for name in plain}
        if POSITION in own.counts:
            counts[POSITION] = np.arange(len(units), dtype=float)
        folds.append(replace(own, counts=counts, weights=[f"{folder} {fold}"]))
    return own, folds


def pooled(folds: Sequence[Results]) -> Results:
    counts = {name: np.hstack([fold.counts[name] for fold in folds]) for name in folds[0].counts}
    counts[FOLD_COLUMN] = np.repeat(np.arange(len(folds)), [fold.unit_count for fold in folds])
    if POSITION in counts:
        counts[POSITION] = np.arange(len(counts[POSITION]), dtype=float)
    return replace(folds[0], counts=counts, weights=[fold.weights[0] for fold in folds])


def moved(results: Results, by: float) -> Results:
    """Add to the main metric in every unit alike, which leaves its noise as it is."""
    ratio = results.metrics[results.main]
    assert isinstance(ratio, Ratio)
    below = sum(weight * results.counts[name] for name, weight in ratio.denominator.items())
    shifted = replace(ratio, numerator={**ratio.numerator, "shift": 1})
    metrics = {**results.metrics, results.main: shifted}
    return replace(
        results, metrics=metrics, counts={**results.counts, "shift": np.multiply(by, below)}
    )


def single_tests(run: Run, task: str) -> list[Tests]:
    """List a run's tests without folds. A fold of pictures is one too, as it has a test's size."""
    own, folds = run
    return [(test,) for test in ([own, *folds] if task == "masks" else [own])]


def single_pairs(bases: Sequence[Run], heads: Sequence[Run], task: str) -> Iterator[Pair]:
    for base, head in permutations(bases, 2) if bases is heads else product(bases, heads):
        yield from zip(single_tests(base, task), single_tests(head, task), strict=True)


def pooled_pairs(bases: Sequence[Run], heads: Sequence[Run]) -> Iterator[Pair]:
    rng = np.random.default_rng(0)
    choices = list(permutations(bases, 2) if bases is heads else product(bases, heads))
    for _ in range(COMBINATIONS):
        chosen = [choices[number] for number in rng.integers(len(choices), size=len(FOLDS))]
        sides = []
        for runs in zip(*chosen, strict=True):
            folds = [run[1][fold] for fold, run in enumerate(runs)]
            sides.append((runs[0][0], pooled(folds)))
        yield sides[0], sides[1]


def passes(pair: Pair, by: float) -> bool:
    """Run the real check, on a head whose main metric is moved, and whose settings differ."""
    sides = []
    for tests, shift, params in zip(pair, (0, by), ({}, {"changed": True}), strict=True):
        own, *of_folds = (moved(test, shift) for test in tests)
        side = Side(Revision("side", {}, {}, Path(), None), params=params, results=own)
        sides.append(replace(side, pooled=of_folds[0]) if of_folds else side)
    return Comparison(sides[0], sides[1]).passes


def score(tests: Tests) -> float:
    return tests[-1].value(tests[-1].main) or 0


def mean_loss(pairs: Sequence[Pair]) -> float:
    return float(np.mean([score(base) - score(head) for base, head in pairs]))


def rates(equal: Sequence[Pair], worse: Sequence[Sequence[Pair]]) -> list[str]:
    """Give the shares that fail and pass. The `worse` pairs come by the draw of the data."""
    failing = np.mean([not passes(pair, 0) for pair in equal])
    by = mean_loss([pair for pairs in worse for pair in pairs]) - LOSS
    passing = np.mean([passes(pair, by) for pairs in worse for pair in pairs])
    return [f"{failing:.1%} of {len(equal):,}", f"{passing:.1%}"]


def row(name: str, draws: Sequence[Mapping[str, Sequence[Run]]]) -> list[str]:
    task = SETS[name].task
    equal = [pair for runs in draws for pair in single_pairs(runs["equal"], runs["equal"], task)]
    worse = [list(single_pairs(runs["equal"], runs["worse"], task)) for runs in draws]
    equal_folds = [pair for runs in draws for pair in pooled_pairs(runs["equal"], runs["equal"])]
    worse_folds = [list(pooled_pairs(runs["equal"], runs["worse"])) for runs in draws]
    trainings = sum(len(runs[kind]) for runs in draws for kind in runs) * (1 + len(FOLDS))
    usual = np.mean([score(base) for base, _ in equal_folds])
    handicap = mean_loss([pair for pairs in worse_folds for pair in pairs])
    described = [name, f"{trainings}", f"{usual:.3f}", f"{handicap:.3f}"]
    return [*described, *rates(equal, worse), *rates(equal_folds, worse_folds)]


def main() -> None:
    kinds = ["an equal model fails", "five points worse passes"]
    header = ["data", "trainings", "score", "the handicap costs", *kinds]
    header += [f"with folds, {kind}" for kind in kinds]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name in SETS:
        draws = []
        for folder in sorted(Path(sys.argv[1]).glob(f"{name}/draw_*")):
            runs = {
                kind: [
                    read_run(run, SETS[name].task)
                    for run in sorted(folder.glob(f"{kind}_*"))
                    if not run.suffix
                ]
                for kind in ("equal", "worse")
            }
            if len(runs["equal"]) > 1 and runs["worse"]:
                draws.append(runs)
        if draws:
            print(f"| {' | '.join(row(name, draws))} |", flush=True)


if __name__ == "__main__":
    main()
