"""Make the files of a release that the tests hold every later commit to. All data is synthetic.

    python tests/released/pin.py CHECKOUT_OF_THE_RELEASE NEW_FOLDER

Use a Python in which that release is installed, as this runs the release's own commands. Fit it to
each release, run it once, and never edit what it wrote.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ruamel.yaml import YAML

SETTINGS = {
    "xpoint": "simulate.runs=3 simulate.sheets=0 simulate.frames=1 simulate.modes=24 "
    "simulate.size=32 simulate.wavenumber=2.5 patchify.size=16 patchify.max_patches=48 "
    "model.width=2 model.depth=2 train.max_epochs=8 train.early_stopping=null",
    "tags": "simulate.documents=60 simulate.labels=3 simulate.words=20 tokenize.max_terms=60 "
    "model.width=4 train.batch_size=8 train.lr=0.03 train.max_steps=60 train.early_stopping=null",
    "table": "simulate.rows=120 model.width=4 model.blocks=1 model.members=2 model.bins=4 "
    "train.batch_size=16 train.max_steps=60 train.lr=0.03 train.early_stopping=null",
    "particles": "simulate.train=2 simulate.valid=1 simulate.test=1 simulate.steps=12 "
    "simulate.cells=8 model.latent=4 model.steps=1 train.max_epochs=12 train.early_stopping=null",
    "masks": "simulate.pictures=12 simulate.size=24 patchify.size=16 patchify.max_patches=64 "
    "model.width=2 model.depth=2 train.early_stopping=null",
    "blank": "model.width=4 train.max_steps=60 train.early_stopping=null",
}
# What `predict` is given, the file that it writes, and the stores to keep.
FILES = {
    "xpoint": (
        "data/simulated/run_000/frame_1.npz",
        "predicted.csv",
        "frames.h5 labels patches.h5 split.json",
    ),
    "tags": ("data/documents/test.jsonl", "predicted.jsonl", "documents tokens"),
    "table": ("data/simulated.csv", "predicted.csv", "rows"),
    "particles": ("data/simulated/test.npz", "predicted.h5", "trajectories"),
    "masks": ("data/simulated/images", "predicted", "pictures.h5 patches.json split.csv"),
    "blank": ("signals.npy", "predicted.csv", ""),
}
# Prints, for each task, what every absent key means; and each command's flags.
INTERFACE = """
import contextlib, json, pathlib, re, subprocess, sys, tempfile
from stages import params
from stages.engine.description import TOP, all_sections
from stages.engine.task import find_task
from stages.scaffold.init import known_tasks

def shown(*command):
    words = [sys.executable, "-m", "stages", *command, "--help"]
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout

commands = re.findall(r"(?m)^  ([a-z][a-z-]+)  ", shown())
flags = {name: re.findall(r"(?m)^  (--[\\w-]+)", shown(name)) for name in commands}
absent = {}
for task in known_tasks():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        pathlib.Path("params.yaml").write_text(f"format_version: 2\\ntask: {task}")
        absent[task] = {TOP: params.load_project().model_dump(mode="json")}
        for name, kind in all_sections(task).items():
            if name != TOP:
                own = find_task(task, "").train_defaults if name == "train" else {}
                absent[task][name] = params.load(name, kind, own).model_dump(mode="json")
print(json.dumps({"flags": flags, "absent": absent}, indent=1))
"""


def run(*command, cwd):
    words = list(map(str, command))
    return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def stagewise(*arguments, cwd):
    return run(sys.executable, "-m", "stages", *arguments, cwd=cwd)


def keep(project, names, folder):
    pictures = shutil.ignore_patterns("plots")
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (project / name).is_dir():
            shutil.copytree(project / name, folder / name, ignore=pictures)
        else:
            shutil.copyfile(project / name, folder / name)


def keep_checkpoint(project, folder):
    """Stop a second training about a third of the way through."""
    steps = json.loads((project / "metrics/train.json").read_text())["steps"]
    text = (project / "params.yaml").read_text()
    text = text.replace("seconds: 60.0", "seconds: 0.0001")
    (project / "params.yaml").write_text(text.replace("logger: null", "logger: CSVLogger"))
    with subprocess.Popen([sys.executable, "-m", "stages.train"], cwd=project) as process:
        while not any(int(it.stem[5:]) >= steps / 3 for it in project.glob("checkpoints/*/*.ckpt")):
            time.sleep(0.001)
        process.send_signal(signal.SIGTERM)
    shutil.copy(checkpoint := max(project.glob("checkpoints/*/*.ckpt")), folder)
    shutil.copy(checkpoint.with_name("logged.json"), folder)


def pin_task(release, task, project, folder):
    given, predicted, stores = FILES[task]
    settings = (f"--set={it}" for it in SETTINGS[task].split())
    stagewise("init", project, "--task", task, *settings, cwd=release)
    run("dvc", "repro", cwd=project)
    if task == "blank":
        np.save(project / given, np.sin(np.outer([8, 16, 24], np.linspace(0, 1, 64)), dtype="f4"))
    for cached in project.glob(".dvc/tmp/rivals/*.json"):
        folder.mkdir(exist_ok=True)
        shutil.copy(cached, folder / "rival.json")
    stores = [f"data/{name}" for name in stores.split()]
    keep(project, ["params.yaml", "models", "metrics", *stores, given], folder)
    flags = ["--threshold", "0.01"] if task == "xpoint" else []
    flags += ["--plot", "overlays"] if task == "masks" else []
    stagewise("predict", "models/model.pt", given, "--out", folder / predicted, *flags, cwd=project)
    stages = YAML().load(project / "dvc.yaml")["stages"]
    commands = {name: stage["cmd"] for name, stage in stages.items()}
    (folder / "stages.json").write_text(json.dumps(commands, indent=1))
    keep_checkpoint(project, folder)


def pin_generated(project, folder):
    """Three replies of a stand-in for a language model, of which a person strikes the first."""
    from tests.tags.stand_in import serving

    label = json.loads((project / "data/tokens/manifest.json").read_text())["vocabulary"]["labels"]
    with serving() as server:
        augment = {"model": "small", "base_url": server.url, "tags": label[:1], "per_tag": 3}
        YAML().dump({"task": "tags", "augment": augment}, project / "params.yaml")
        run(sys.executable, "-m", "stages.tags.augment", cwd=project)
    documents = project / "generated/documents.jsonl"
    documents.write_text(documents.read_text().split("\n", 1)[1])
    run(sys.executable, "-m", "stages.tags.augment", cwd=project)
    keep(project, ["params.yaml", "prompt.txt", "generated", "replies"], folder)


def pin_cells(release, project, folder):
    """A table as people type one, whose model must go on reading its cells in the same way."""
    rng, lines = np.random.default_rng(0), ["day;size;site;wait;share;target"]
    for _ in range(90):
        size, site = rng.uniform(0, 3000), rng.choice(["North", "north ", "SOUTH", "East", "NA"])
        day = f"{rng.integers(1, 29):02}.{rng.integers(1, 13):02}.{rng.integers(20, 24)}"
        wait = f"{rng.integers(3)}:{rng.integers(60):02}:00"
        target = "Yes" if size / 3000 + (site == "East") + rng.normal(0, 0.4) > 0.8 else "No"
        lines.append(f"{day};{size:.1f};{site};{wait};{rng.integers(99)}%;{target}")
    source = project.with_suffix(".csv")
    source.write_text("\n".join(re.sub(r"\.(\d;)", r",\1", line) for line in lines))
    settings = (f"--set={it}" for it in SETTINGS["table"].split()[1:])
    stagewise("init", project, "--task", "table", "--data", source, *settings, cwd=release)
    run("dvc", "repro", "train", cwd=project)
    keep(project, ["models"], folder)
    shutil.copy(source, folder / "table.csv")
    stagewise("predict", "models/model.pt", "table.csv", "--out", "predicted.csv", cwd=folder)


def pin_edited(release, project, folder):
    """A whole project, as a git bundle, whose network takes its activation from a new module."""
    settings = (f"--set={it}" for it in SETTINGS["table"].split())
    stagewise("init", project, "--task", "table", *settings, cwd=release)
    (project / "layers.py").write_text("from torch import tanh\n")
    network = project / "stages/table/model/ensemble.py"
    text = network.read_text().replace("layer(hidden).relu()", "tanh(layer(hidden))")
    network.write_text(text.replace("\nfrom stages", "\nfrom layers import tanh\nfrom stages", 1))
    run("dvc", "repro", cwd=project)
    run("git", "add", "--all", cwd=project)
    run("git", "commit", "--message", "Use tanh", cwd=project)
    stagewise("seeds", "2", cwd=project)
    keep(project, ["models", "metrics/uncovered.json", "metrics/seeds.json"], folder)
    run("git", "bundle", "create", folder / "project.bundle", "HEAD", "main", cwd=project)
    arguments = "models/model.pt", "data/simulated.csv", "--out", folder / "predicted.csv"
    stagewise("predict", *arguments, cwd=project)
    stagewise("tune", "--trials", "2", "--no-experiment", cwd=project)
    shutil.copy(next(project.glob("checkpoints/tune-*/trials.json")), folder)


def pin_array(release, scratch, folder):
    from tests.fields import gkyl_bytes

    (scratch / "a.gkyl").write_bytes(gkyl_bytes(np.arange(72.0).reshape(4, 6, 3), upper=[2, 3]))
    stagewise("convert", scratch / "a.gkyl", folder / "array.h5", cwd=release)


def main(release, folder):
    sys.path.insert(0, str(release))
    os.environ |= {"DVC_NO_ANALYTICS": "1", "OMP_NUM_THREADS": "1", "no_proxy": "127.0.0.1"}
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "stagewise", f"GIT_{role}_EMAIL": "pin@example.invalid"}
    folder.mkdir()
    (folder / "interface.json").write_text(run(sys.executable, "-c", INTERFACE, cwd=release))
    with TemporaryDirectory() as name:
        scratch = Path(name)
        for task in SETTINGS:
            pin_task(release, task, scratch / task, folder / task)
        pin_generated(scratch / "tags", folder / "augmented")
        pin_cells(release, scratch / "cells", folder / "cells")
        pin_edited(release, scratch / "edited", folder / "edited")
        pin_array(release, scratch, folder)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
