"""Real trainings for `power`: small public data sets, each with several seeds and five folds.

A stage's fold is fixed when stagewise is imported. So each fold gets a process that imports it
anew, forked from one that has imported torch and Lightning.
"""

import gzip
import importlib
import os
import random
import shutil
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import pandas as pd

FOLDS = [0, 1, 2, 3, 4]
HEAVY = "torch", "torch._dynamo", "lightning.pytorch", "sklearn.ensemble", "matplotlib.figure"


@dataclass(frozen=True)
class DataSet:
    task: str
    source: str  # below STAGEWISE_TEST_DATA
    size: int  # of one draw from it
    draws: int
    settings: Mapping[str, object]
    handicap: Mapping[str, object]  # that costs about five points


def ignoring(*columns: str) -> dict[str, object]:
    return {"convert.types": dict.fromkeys(columns, "ignored")}


SETS = {
    "adult": DataSet(
        "table",
        "tables/adult.csv.gz",
        1000,
        4,
        {"convert.target": "income", "evaluate.main": "accuracy"},
        ignoring("marital_status", "relationship", "capital_gain", "capital_loss"),
    ),
    "goemotions": DataSet(
        "tags",
        "goemotions/train.csv.gz",
        1000,
        3,
        {"convert.text": ["text"], "convert.labels": "labels", "convert.id": "id"},
        {"tokenize.max_tokens": 10},
    ),
    "abstracts": DataSet(
        "tags", "mesh/cohen2006.jsonl.gz", 1000, 2, {}, {"tokenize.max_tokens": 24}
    ),
    "banking77": DataSet(
        "tags",
        "banking77/train.csv.gz",
        1000,
        2,
        {"convert.text": ["text"], "convert.labels": "category", "convert.id": None},
        {"tokenize.max_tokens": 11},
    ),
    "blowholes": DataSet("masks", "masks/blowholes", 30, 1, {}, {"patchify.max_patches": 300}),
    "membranes": DataSet("masks", "masks/membrane", 30, 1, {}, {"patchify.max_patches": 220}),
}


def draw(data: DataSet, number: int, folder: Path) -> Path:
    """Copy one of the set's disjoint random parts into the folder, and return its path."""
    source = Path(os.environ["STAGEWISE_TEST_DATA"], data.source).resolve()
    part = slice(number * data.size, (number + 1) * data.size)
    if ".csv" in source.suffixes:
        rows = pd.read_csv(source, dtype=str, keep_default_na=False)
        rows.sample(frac=1, random_state=0)[part].to_csv(folder / "part.csv", index=False)
        return folder / "part.csv"
    if ".jsonl" in source.suffixes:
        lines = gzip.decompress(source.read_bytes()).splitlines(keepends=True)
        random.Random(0).shuffle(lines)
        (folder / "part.jsonl").write_bytes(b"".join(lines[part]))
        return folder / "part.jsonl"
    if not (pictures := sorted(source.glob("*.jpg"))):  # the slices, which are 30 in all
        return source
    random.Random(0).shuffle(pictures)
    (folder / "part").mkdir()
    for picture in pictures[part]:
        for path in (picture, picture.with_suffix(".png")):
            shutil.copy(path, folder / "part")
    return folder / "part"


def runs(names: list[str], seeds: int) -> Iterator[tuple[str, int, str, int]]:
    """List each set's draws with the variants and seeds, so that any first part is balanced."""
    for seed in range(seeds):
        for name in names:
            for number in range(SETS[name].draws):
                yield name, number, "equal", seed
                yield name, number, "worse", seed


def run_folder(results: Path, name: str, number: int, variant: str, seed: int) -> Path:
    return results / name / f"draw_{number}" / f"{variant}_{seed}"


def retrain(job: tuple[Path, str, int, str, int]) -> None:
    """Run a project with its folds, and keep only what its tests counted."""
    folder = run_folder(*job)
    _, name, number, variant, seed = job
    data, root = SETS[name], folder.with_suffix(".running")
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    settings = {**data.settings, **(data.handicap if variant == "worse" else {})}
    settings |= {"convert.source": str(draw(data, number, root)), "folds": FOLDS}
    settings |= {"seed": seed + 100 * (variant == "worse"), "evaluate.rival": False}
    settings |= {"runtime.workers": 0, "runtime.threads": 1, "runtime.devices": 1}
    for fold in ["", *map(str, FOLDS)]:
        if not (child := os.fork()):
            run_stages(root, data.task, settings, fold)
        if os.waitpid(child, 0)[1]:
            raise RuntimeError(f"{root}: a stage failed; see its log")
    for path in (*root.glob("metrics/*.*"), *root.glob("data/folds/*/test/counts.json")):
        kept = folder / (path.name if path.parent.name == "metrics" else f"{path.parts[-3]}.json")
        kept.parent.mkdir(exist_ok=True)
        shutil.copy(path, kept)
    shutil.rmtree(root)


def run_stages(root: Path, task: str, settings: Mapping[str, object], fold: str) -> None:
    """Run the stages of the project's own model or of one fold, and end this process."""
    status = 1
    try:
        os.environ["STAGEWISE_FOLD"] = fold
        os.dup2(os.open(root / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
        for module in [*sys.modules]:
            if module.partition(".")[0] in ("stages", "stagewise"):
                del sys.modules[module]
        from benchmarks.measuring import PREPARATION, plain_project
        from stagewise.core.spec import stock_spec

        if not fold:
            plain_project(root, task, settings)
        os.chdir(root)
        sys.path.insert(0, str(root))
        first = stock_spec(task).fold_stages if fold else PREPARATION[task][1:]
        for module in (*(f"{task}.{name}" for name in first), "train", "evaluate"):
            importlib.import_module(f"stages.{module}").main()
        status = 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)


def main() -> None:
    """Take the folder for the results, the number of seeds, and the names of any of the sets."""
    results, seeds, names = Path(sys.argv[1]).resolve(), int(sys.argv[2]), sys.argv[3:] or [*SETS]
    for package in HEAVY:
        importlib.import_module(package)
    jobs = [(results, *run) for run in runs(names, seeds) if not run_folder(results, *run).exists()]
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        for done, _ in enumerate(pool.map(retrain, jobs), 1):
            print(f"{done} of {len(jobs)} projects", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
