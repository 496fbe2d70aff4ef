"""What a busy machine costs X-point training, and what sleeping threads cost it on an idle one."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.measuring import ROUNDS, change, default_project, middle, scratch, trained
from stages.formats.files.parallel import cores

SECONDS = 15  # of each training


@contextmanager
def busy_machine() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(cores()):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def main() -> None:
    with scratch() as folder:
        root = default_project(folder / "project", "xpoint")
        brief = {"train.max_time": SECONDS, "train.trainer_kwargs": {"limit_val_batches": 1}}
        change(root, {"runtime.accelerator": "cpu", **brief})
        shares, gains = [], []
        for _ in range(ROUNDS):
            alone = trained(root)["samples_per_second"]
            gains.append(trained(root, OMP_WAIT_POLICY="ACTIVE")["samples_per_second"] / alone)
            with busy_machine():
                shares.append(trained(root)["samples_per_second"] / alone)
        kept = middle(shares, ".0%")
        print(f"{alone:.0f}/s alone, and {kept} of that beside {cores()} busy processes")
        print(f"alone, threads that spin are {middle(gains)} times as fast")


if __name__ == "__main__":
    main()
