"""The default X-point training in each dtype: its time and peak memory over float32's."""

import torch

from benchmarks.measuring import ROUNDS, change, default_project, middle, scratch, trained
from stages.engine.precision import precision_name

DTYPES = ("float32", "bfloat16", "float16")
SHORT = {"train.max_steps": 150, "train.trainer_kwargs": {"limit_val_batches": 1}}


def main() -> None:
    runs: dict[str, list[dict[str, float]]] = {dtype: [] for dtype in DTYPES}
    with scratch() as folder:
        root = default_project(folder / "project", "xpoint")
        for dtype in DTYPES * ROUNDS:
            change(root, {**SHORT, "amp.dtype": dtype})
            runs[dtype].append(trained(root))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for dtype, own in runs.items():
        pairs = zip(runs["float32"], own, strict=True)
        times = [base["samples_per_second"] / run["samples_per_second"] for base, run in pairs]
        memory = middle([run["peak_memory_mb"] for run in own], ".0f")
        print(f"{precision_name(dtype, device)}: {middle(times)} × float32's time, {memory} MB")


if __name__ == "__main__":
    main()
