"""A real project in which every kind of input changes the result, and a run takes two seconds.

    world/site/               an installed package, `knob`
    world/outside/            data that no git has
    world/repository/mylib/   code beside the project
    world/repository/project/ the stages fingerprint, prepare, train and evaluate

A sample's class is the name of its folder. A stage runs the shell command in the variable
`AT_<moment>` when it comes to that moment, which is how a test edits during a run.
"""

import contextlib
import os
import shutil

from ruamel.yaml import YAML

from tests.forking import Fork
from tests.projects import Project, call, stagewise

MOMENTS = "prepare", "task", "step", "evaluate"
SHARED = """
import os, subprocess

OFFSET = 0


def moment(name):
    if command := os.environ.pop(f"AT_{name}", None):
        subprocess.run(command, shell=True, check=True)
"""
PREPARE = """
import os
from pathlib import Path

from stages.shared import OFFSET, moment
from stagewise import Section, run
from stagewise.core import params

POWER = 1


class Prepare(Section):
    scale: float


def main():
    moment("prepare")
    scale = params.load("prepare", Prepare).scale
    values = [float(path.read_text()) for path in sorted(Path("data/outside").glob("*.txt"))]
    Path("data/shift.txt").write_text(str((scale * sum(values)) ** POWER + OFFSET))


run(main)
"""
TASK = """
import os
import sys
from pathlib import Path

import knob
import torch
from torch import nn

from stages.shared import OFFSET, moment
from stagewise import Classification, Section

sys.path.insert(0, os.path.abspath(".."))
moment("task")

from mylib.gain import GAIN

WIDTH = 2


class Samples:
    def __init__(self, split="train"):
        folders = os.walk("data/raw", followlinks=True)
        paths = sorted(Path(folder, name) for folder, _, names in folders for name in names)
        self.paths = [path for path in paths if path.suffix == ".txt" and "/." not in str(path)]
        self.shift = float(Path("data/shift.txt").read_text()) + knob.VALUE + OFFSET
        self.shift += ("train", "valid", "test").index(split) / 8

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        value = GAIN * float(self.paths[index].read_text()) + self.shift
        return torch.tensor([value / 10]), int(self.paths[index].parts[2] == "b")


class Rival:
    name, metrics, settings = "a rule", ["accuracy"], {}

    def fit(self):
        return {"positives": sum(label for _, label in Samples())}

    def score(self, unit):
        return {"score": Samples()[int(unit[-2:])][1], "scored": 1}


class Lab(Classification):
    Settings, steps = Section, 0

    def dataset(self, split):
        return Samples(split)

    def build_model(self):
        return nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))

    def loss(self, model, batch):
        self.steps += model.training
        if self.steps == 3:
            moment("step")
        return super().loss(model, batch)

    def evaluation(self, model):
        moment("evaluate")
        evaluation = super().evaluation(model)
        evaluation.rival = Rival()
        return evaluation


TASK = Lab
"""
FILES = {
    "site/knob.py": "VALUE = 1\n",
    "site/knob-1.dist-info/METADATA": "Name: knob\nVersion: 1\n",
    "site/knob-1.dist-info/top_level.txt": "knob\n",
    "outside/one.txt": "1",
    "elsewhere/c/9.txt": "9",
    "repository/mylib/__init__.py": "",
    "repository/mylib/gain.py": "GAIN = 1\n",
    "repository/project/stages/shared.py": SHARED,
    "repository/project/stages/prepare.py": PREPARE,
    "repository/project/stages/blank/task.py": TASK,
    **{f"repository/project/data/raw/{'ab'[n // 3]}/{n}.txt": str(n) for n in range(6)},
}
PARAMS = {
    "format_version": 2,
    "task": "blank",
    "seed": 0,
    "folds": [],
    "prepare": {"scale": 1},
    "amp": {"dtype": "float32"},
    "model": {},
    "train": {"batch_size": 32, "max_epochs": 4, "lr": 0.1, "init_from": "data/init_from"},
    "evaluate": {},
    "runtime": {"accelerator": "cpu", "checkpoint_seconds": 0.001, "workers": 0},
}
PREPARING = """stages:
  prepare:
    cmd: python -m stages.prepare
    params: [prepare]
    deps: [stages/prepare.py, stages/shared.py, data/outside]
    outs: [data/shift.txt]
"""
DEPS = ["../mylib/gain.py", "data/raw", "data/shift.txt"]


class Lab(Project):
    @classmethod
    def create(cls, world):
        lab = cls(world / "repository/project")
        call("git", "init", "--initial-branch=main", lab.root.parent)
        (lab.root.parent / ".gitignore").write_text("__pycache__/\n")
        stagewise("init", lab.root, "--task", "blank")
        for name, text in FILES.items():
            (world / name).parent.mkdir(parents=True, exist_ok=True)
            (world / name).write_text(text.lstrip())
        (lab.root / "data/outside").symlink_to("../../../outside")
        YAML().dump(PARAMS, lab.root / "params.yaml")
        lab.edit("dvc.yaml", "stages:\n", PREPARING)
        lab.sh("echo knob==1 >> requirements.txt; echo '!/data/outside' >> .gitignore")
        lab.sh("echo '!/data/raw/**' >> .gitignore; echo /data/shift.txt >> .gitignore")
        for dep in DEPS:
            lab.add_dep(dep)
        lab.repro()
        lab.commit()
        return lab

    @property
    def world(self):
        return self.root.parents[1]

    def copy(self, world):
        shutil.copytree(self.world, world, symlinks=True)
        return Lab(world / "repository/project")

    def sh(self, command):
        return call("sh", "-c", command, cwd=self.root)

    def add_dep(self, dep):
        self.sh(f"sed -i 's|^      - stages/blank$|&\\n      - {dep}|' dvc.yaml")

    def repro(self, *arguments, status=0, forked=True, **edits):
        """Run `dvc repro`, with a shell command for any of `MOMENTS`."""
        env = {f"AT_{moment}": command for moment, command in edits.items()}
        env["PYTHONPATH"] = f"{self.world / 'site'}{os.pathsep}{os.environ['PYTHONPATH']}"
        if not forked:
            return self.dvc("repro", *arguments, env=env, status=status)
        done = Fork("-m", "tests.forked_dvc", "repro", *arguments, cwd=self.root, env=env).wait()
        assert status in (None, done.returncode), done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def results(self):
        """All that two runs on the same inputs must have alike."""
        texts = [(self.root / "metrics" / name).read_text() for name in ("units.csv", "steps.csv")]
        weights = self.json("metrics/train.json")["weights_sha256"]
        return weights, self.json("metrics/eval.json")["rival"], *texts

    def from_nothing(self, world):
        """Copy it without anything that a run has made or kept."""
        fresh = self.copy(world)
        made = "dvc.lock .dvc/cache .dvc/tmp checkpoints models metrics data/shift.txt fingerprints"
        fresh.sh(f"rm -rf {made}; find ../.. -name __pycache__ -prune -exec rm -r {{}} +")
        return fresh

    def stale_by_dvc(self):
        """Ask `dvc status`. That something of DVC's cache is absent says nothing of the metrics."""
        from dvc.repo import Repo

        cached, stale = {"models/model.pt", "data/shift.txt"}, set()
        with contextlib.chdir(self.root), Repo() as repo:
            for name, causes in repo.status().items():
                for cause in causes:
                    files = next(iter(cause.values())) if isinstance(cause, dict) else {cause: ""}
                    if any(file not in cached or how == "modified" for file, how in files.items()):
                        stale.add(name)
        return stale

    def stale_by_check(self):
        from stagewise.report.hashes import Files
        from stagewise.report.revision import working_tree
        from stagewise.report.staleness import read_pipeline, stale_stages

        tree = working_tree(self.root)
        return set(stale_stages(Files(tree), read_pipeline(tree)))
