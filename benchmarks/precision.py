"""Training in bfloat16 against float32: the ratio of their rates, and the validation loss of each.

    python -m benchmarks.precision [CASE…]

The pretrained models train on the outside data, which STAGEWISE_TEST_DATA names.
"""

import os
import sys
from pathlib import Path

from benchmarks.measuring import ROUNDS, change, default_project, middle, scratch, trained
from stagewise.core.spec import stock_spec

DTYPES = "float32", "bfloat16"
DATA = Path(os.environ.get("STAGEWISE_TEST_DATA", "")).absolute()
CAMVID = {"convert.source": str(DATA / "masks/camvid"), "convert.ignore": 11}
BANKING = {"convert.source": str(DATA / "banking77"), "convert.labels": "category"}
# The task, its settings, and the steps to take.
CASES = {
    "default": ("xpoint", {}, 300),
    "wide": ("xpoint", {**stock_spec("xpoint").presets["gpu"].values, "model.width": 32}, 16),
    "masks": ("masks", CAMVID, 150),
    "encoder": ("tags", {**stock_spec("tags").presets["encoder"].values, **BANKING}, 16),
}


def compare(root: Path) -> str:
    runs: dict[str, list[dict[str, float]]] = {dtype: [] for dtype in DTYPES}
    for dtype in DTYPES * ROUNDS:
        change(root, {"amp.dtype": dtype})
        runs[dtype].append(trained(root))
    pairs = list(zip(*runs.values(), strict=True))
    gains = [half["samples_per_second"] / full["samples_per_second"] for full, half in pairs]
    losses = " and ".join(f"{run['valid_loss']:.4g}" for run in pairs[0])
    return f"{middle(gains)} times as fast; valid_loss {losses}"


def main() -> None:
    with scratch() as folder:
        for name in sys.argv[1:] or CASES:
            task, settings, steps = CASES[name]
            short = {"train.max_steps": steps, "train.trainer_kwargs": {"limit_val_batches": 2}}
            root = default_project(folder / name, task, {**settings, **short})
            print(f"{name}: {compare(root)}", flush=True)


if __name__ == "__main__":
    main()
