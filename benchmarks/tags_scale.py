"""Each tags stage's time and memory on 100,000 and 1,000,000 synthetic documents."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measuring import Cost, measure

PREPARATION = ("tags.convert", "tags.augment", "tags.tokenize")
STAGES = ("tags.simulate", *PREPARATION, "train", "evaluate")
SETTINGS = ("simulate.labels=30000", "train.max_steps=50", "runtime.progress=false")


def costs(documents: int, folder: Path) -> dict[str, Cost]:
    sets = [f"--set={it}" for it in (f"simulate.documents={documents}", *SETTINGS)]
    measure([sys.executable, "-m", "stages", "init", folder, "--task=tags", *sets], folder.parent)
    return {stage: measure([sys.executable, "-m", f"stages.{stage}"], folder) for stage in STAGES}


def main() -> None:
    with TemporaryDirectory() as name:
        few, many = (costs(count, Path(name, str(count))) for count in (100_000, 1_000_000))
        for stage in STAGES:
            time, memory = (
                large / small for small, large in zip(few[stage], many[stage], strict=True)
            )
            print(f"{stage}: {few[stage]} → {many[stage]}: time ×{time:.1f}, memory ×{memory:.2f}")
        for stage in ("tags.convert", "tags.tokenize"):
            command = "taskset", "--cpu-list", "0", sys.executable, "-m", f"stages.{stage}"
            alone = measure(command, Path(name, "1000000"))
            print(
                f"{stage}: {alone.seconds / many[stage].seconds:.2f} times as fast as on one core"
            )


if __name__ == "__main__":
    main()
