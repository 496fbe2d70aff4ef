"""Each task's train stage on a CPU, against the loops of `bare_loop`.

The stage also reads, augments, clips, logs, validates and saves.
"""

import sys

from benchmarks.measuring import ROUNDS, change, default_project, looped, middle, scratch, trained

# The share of one epoch, for training and validation alike. Null is the whole default training.
SHARES = {"xpoint": 0.5, "tags": None, "particles": 1.0, "table": None}


def main() -> None:
    with scratch() as folder:
        for task in sys.argv[1:] or SHARES:
            root = default_project(folder / task, task)
            change(root, {"runtime.accelerator": "cpu"})
            if share := SHARES[task]:
                limits = {"limit_train_batches": share, "limit_val_batches": share}
                change(root, {"train.max_epochs": 1, "train.trainer_kwargs": limits})
            rounds = [(trained(root)["samples_per_second"], looped(root)) for _ in range(ROUNDS)]
            ours = middle([stage / loops["bare"] for stage, loops in rounds], ".0%")
            limit = middle([stage / loops["lightning"] for stage, loops in rounds], ".0%")
            rate = f"{rounds[-1][0]:,.0f}/s"
            print(f"{task}: {rate}, {ours} of a bare loop, {limit} of Lightning's", flush=True)


if __name__ == "__main__":
    main()
