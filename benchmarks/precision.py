"""X-point training in each dtype: its time over float32's, and its peak memory."""

from pathlib import Path

import torch

from benchmarks.measuring import ROUNDS, change, default_project, middle, scratch, trained
from stagewise.training.precision import precision_name

DTYPES = ("float32", "bfloat16", "float16")
STEPS = {8: 200, 32: 80}  # by model.width: the default, and one whose time goes to convolutions


def compare(root: Path) -> None:
    runs: dict[str, list[dict[str, float]]] = {dtype: [] for dtype in DTYPES}
    for dtype in DTYPES * ROUNDS:
        change(root, {"amp.dtype": dtype})
        runs[dtype].append(trained(root))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for dtype, own in runs.items():
        pairs = zip(runs["float32"], own, strict=True)
        times = [base["samples_per_second"] / run["samples_per_second"] for base, run in pairs]
        memory = middle([run["peak_memory_mb"] for run in own], ".0f")
        print(f"  {precision_name(dtype, device)}: {middle(times)} × float32's time, {memory} MB")


def main() -> None:
    with scratch() as folder:
        root = default_project(folder / "project", "xpoint")
        change(root, {"train.trainer_kwargs": {"limit_val_batches": 1}})
        for width, steps in STEPS.items():
            change(root, {"model.width": width, "train.max_steps": steps})
            print(f"width {width}", flush=True)
            compare(root)


if __name__ == "__main__":
    main()
