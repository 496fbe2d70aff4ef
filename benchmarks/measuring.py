"""What the benchmarks share: scratch projects, and the time and memory of a command."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ruamel.yaml import YAML

from stagewise.core.files import write_text
from stagewise.core.project import LIBRARY
from stagewise.pipeline.fingerprints import fingerprints

ROUNDS = 3  # taking turns spreads the machine's noise over both sides
STAGEWISE = sys.executable, "-m", "stagewise"
PREPARATION = {
    "xpoint": ("simulate", "convert", "label", "patchify"),
    "tags": ("simulate", "convert", "augment", "tokenize"),
    "particles": ("simulate", "convert"),
    "table": ("simulate", "convert"),
    "masks": ("simulate", "convert", "patchify"),
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # of its largest process
    cores: float  # that it kept busy, on average

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB, {self.cores:.1f} cores"


def measure(
    command: Sequence[str | Path], folder: Path, expected: int = 0, /, **environment: str
) -> Cost:
    """Its output is shown only if it fails."""
    log, started = folder / ".benchmark.log", time.perf_counter()
    with log.open("wb") as stream:
        variables = os.environ | environment
        with subprocess.Popen(
            command, cwd=folder, env=variables, stdout=stream, stderr=stream
        ) as it:
            _, status, usage = os.wait4(it.pid, 0)
    seconds = time.perf_counter() - started
    if os.waitstatus_to_exitcode(status) != expected:
        raise SystemExit(f"{command} failed:\n{log.read_text(errors='replace')}")
    log.unlink()
    return Cost(seconds, usage.ru_maxrss / 1024, (usage.ru_utime + usage.ru_stime) / seconds)


@contextmanager
def scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="stagewise-") as name:
        yield Path(name)


def new_project(root: Path, task: str, settings: Mapping[str, object]) -> Path:
    assignments = (f"--set={key}={json.dumps(it, default=str)}" for key, it in settings.items())
    measure([*STAGEWISE, "init", root, f"--task={task}", *assignments], root.parent)
    return root


def plain_project(root: Path, task: str, settings: Mapping[str, object]) -> Path:
    """Write what the stages need, and nothing that needs git or DVC."""
    # These import torch, whose memory would then count towards every process that this one starts.
    from stagewise.scaffold import params_file
    from stagewise.scaffold.stock import pipeline_text, stock_files

    sections = params_file.fill(task, params_file.all_sections(task), settings)
    for name, text in stock_files(task).items():
        if name.startswith("stages/") or name == "prompt.txt":
            write_text(root / name, text)
    (root / "params.yaml").write_text(params_file.render(sections), encoding="utf-8")
    (root / "dvc.yaml").write_text(pipeline_text(task, simulated=True), encoding="utf-8")
    for path, text in fingerprints(root.resolve()).items():
        write_text(root / path, text)
    for empty in ("init_from", "points"):
        (root / "data" / empty).mkdir(parents=True)
    return root


def default_project(root: Path, task: str, settings: Mapping[str, object] | None = None) -> Path:
    """With its synthetic data, ready to train."""
    plain_project(root, task, settings or {})
    for name in PREPARATION[task]:
        stage(root, f"{task}.{name}")
    return root


def change(root: Path, settings: Mapping[str, object]) -> None:
    yaml = YAML()
    values = yaml.load(root / "params.yaml")
    for key, value in settings.items():
        section, name = key.split(".")
        values[section][name] = value
    yaml.dump(values, root / "params.yaml")


def stage(root: Path, module: str, **environment: str) -> Cost:
    return measure([sys.executable, "-m", f"stages.{module}"], root, **environment)


def trained(root: Path, **environment: str) -> dict[str, float]:
    """Run the train stage, and return its metrics."""
    stage(root, "train", **environment)
    return json.loads((root / "metrics/train.json").read_bytes())


def looped(root: Path, module: str = "bare_loop") -> dict[str, float]:
    """Run a benchmark in the project, and return the figures that it prints."""
    paths = os.pathsep.join(filter(None, [str(LIBRARY.parent), os.environ.get("PYTHONPATH")]))
    command, variables = [sys.executable, "-m", f"benchmarks.{module}"], {"PYTHONPATH": paths}
    return json.loads(subprocess.check_output(command, cwd=root, env=os.environ | variables))


def middle(ratios: Sequence[float], style: str = ".2f") -> str:
    """The median, and every round."""
    return f"{median(ratios):{style}} ({', '.join(format(it, style) for it in ratios)})"
