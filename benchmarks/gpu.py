"""A table of every task's `gpu` preset on one GPU, as `warm_rate` measures it.

    python -m benchmarks.gpu [TASK…]

Give `cpu` to try it without a GPU, or `--check` only to see that there is one. The preset for tags
fetches its encoder.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.measuring import default_project, looped, scratch
from stagewise import run
from stagewise.core.console import UserError
from stagewise.core.spec import stock_spec
from stagewise.training.devices import named_device

TIMED = {"train.max_time": 15}
# Synthetic data that fill the presets' batches. Particles must get as far as the pushforward.
SETTINGS: dict[str, dict[str, object]] = {
    "xpoint": {**TIMED, "simulate.runs": 12, "simulate.sheets": 4},
    "masks": {**TIMED, "simulate.size": 256, "patchify.encoder": None},
    "tags": {**TIMED, "simulate.documents": 10_000, "simulate.words": 200},
    "table": {**TIMED, "simulate.rows": 200_000, "model.boosting": False},
    "particles": {"train.max_steps": 160, "simulate.train": 40, "simulate.test": 2},
}


def prepare(folder: Path, accelerator: str, task: str) -> Path:
    settings = {**stock_spec(task).presets["gpu"].values, **SETTINGS[task]}
    settings |= {
        "runtime.accelerator": accelerator,
        "runtime.devices": 1,
        "runtime.progress": False,
    }
    if accelerator == "cpu":
        settings |= {"train.fast_dev_run": True, "train.batch_size": 2}
    return default_project(folder / task, task, settings)


def compare(root: Path) -> list[str]:
    full, half, bare = looped(root, "warm_rate").values()
    return [f"{full:,.0f}", f"{half:,.0f}", f"{half / full:.2f}", f"{half / bare:.0%}"]


def main() -> None:
    accelerator = "cpu" if "cpu" in sys.argv[1:] else "cuda"
    if named_device("auto").type != "cuda" and accelerator == "cuda":
        raise UserError("this needs a CUDA GPU, and torch has none here")
    if "--check" in sys.argv[1:]:
        return
    tasks = [name for name in sys.argv[1:] if name in SETTINGS] or list(SETTINGS)
    print("| task | samples a second in float32 | in bfloat16 | ratio | share of a bare loop's |")
    print("|---|---|---|---|---|")
    with scratch() as folder:
        with ProcessPoolExecutor(len(tasks), get_context("spawn")) as pool:
            roots = list(pool.map(partial(prepare, folder, accelerator), tasks))
        for task, root in zip(tasks, roots, strict=True):
            print("|", " | ".join([task, *compare(root)]), "|", flush=True)


if __name__ == "__main__":
    run(main)
