"""A table of every task's default training on one GPU, in each dtype, against `bare_loop`.

The stage's rate includes its first, slow steps and its validation. Give `cpu` to try it without
a GPU, or `--check` only to see that there is one.
"""

import sys

from benchmarks.measuring import PREPARATION, change, default_project, looped, scratch, trained
from stagewise import run
from stagewise.core.console import UserError
from stagewise.training.devices import named_device

DTYPES = "float32", "bfloat16", "float16"
# The share of the default training's batches. A CPU gets a hundredth of that.
SHARES = {"xpoint": 0.5, "tags": 1.0, "particles": 0.5, "table": 1.0, "masks": 0.5}


def main() -> None:
    accelerator = "cpu" if "cpu" in sys.argv[1:] else "cuda"
    if named_device("auto").type != "cuda" and accelerator == "cuda":
        raise UserError("this needs a CUDA GPU, and torch has none here")
    if "--check" in sys.argv[1:]:
        return
    print("| task | dtype | samples per second | of a bare loop's | MB | the bare loop's MB |")
    print("|---|---|---|---|---|---|")
    with scratch() as folder:
        for task in PREPARATION:
            share = SHARES[task] / (100 if accelerator == "cpu" else 1)
            limits = {"limit_train_batches": share, "limit_val_batches": share}
            runtime = {"runtime.accelerator": accelerator, "runtime.devices": 1}
            root = default_project(folder / task, task, {**runtime, "train.trainer_kwargs": limits})
            for dtype in DTYPES:
                change(root, {"amp.dtype": dtype})
                stage, loops = trained(root), looped(root)
                rate, memory = stage["samples_per_second"], stage["peak_memory_mb"]
                cells = (
                    f"{rate:,.0f} | {rate / loops['bare']:.0%} | {memory:,} | {loops['memory']:,}"
                )
                print(f"| {task} | {dtype} | {cells} |", flush=True)


if __name__ == "__main__":
    run(main)
