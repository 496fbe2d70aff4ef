"""Driving real projects and commands, as a user does."""

import copy
import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

REPO = Path(__file__).parents[1]
STAGES = ["simulate", "convert", "label", "patchify", "train", "evaluate"]
TINY = [
    "simulate.runs=10",
    "simulate.frames=2",
    "simulate.modes=48",
    "simulate.size=80",
    "simulate.wavenumber=3.5",
    "simulate.diffusivity=0.03",
    "patchify.size=24",
    "patchify.max_patches=640",
    "train.max_epochs=4",
]
SMALL = {
    "xpoint": TINY,
    "tags": [
        "simulate.documents=1200",
        "simulate.labels=12",
        "simulate.words=30",
        "model.width=32",
        "train.lr=0.01",
    ],
    "table": ["simulate.rows=2000", "model.width=32", "train.max_epochs=12", "train.lr=0.01"],
    "particles": [
        "simulate.train=12",
        "simulate.valid=1",
        "simulate.test=6",
        "simulate.steps=40",
        "simulate.cells=8",
        "model.latent=24",
        "model.steps=2",
        "train.batch_size=8",
        "train.max_epochs=5",
        "train.lr=0.01",
    ],
}


def call(*command, cwd=None, env=None, status=0):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def stagewise(*arguments, **options):
    return call(Path(sys.executable).with_name("stagewise"), *arguments, **options)


def refusal(*arguments, **options):
    """The message of a command that must fail as a user's mistake does."""
    done = stagewise(*arguments, status=2, **options)
    assert "Traceback" not in done.stderr
    assert not done.stdout
    return done.stderr


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def stages_run(done):
    return re.findall(r"Running stage '(\w+)'", done.stdout)


class Project:
    def __init__(self, root):
        self.root = root

    def copy(self, root):
        other = copy.copy(self)
        other.root = shutil.copytree(self.root, root, symlinks=True)
        return other

    def dvc(self, *arguments, **options):
        return call("dvc", *arguments, cwd=self.root, **options)

    def stage(self, module, **options):
        return call(sys.executable, "-m", f"stages.{module}", cwd=self.root, **options)

    def stale(self):
        """The stages whose own inputs changed."""
        return set(json.loads(self.dvc("status", "--json").stdout))

    def set(self, key, value):
        yaml = YAML()
        branch = values = yaml.load(self.root / "params.yaml")
        *sections, name = key.split(".")
        for section in sections:
            branch = branch[section]
        branch[name] = value
        yaml.dump(values, self.root / "params.yaml")

    def json(self, name):
        return json.loads((self.root / name).read_text())

    def git(self, *arguments):
        return call("git", *arguments, cwd=self.root).stdout

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--message", "Run the pipeline")
