"""Make the files of a release that the tests hold every later commit to. All data is synthetic.

    python tests/released/pin.py CHECKOUT_OF_THE_RELEASE NEW_FOLDER

It runs only the release's own commands. Run it once for a release, and never edit what it wrote.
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

from ruamel.yaml import YAML

SETTINGS = {
    "xpoint": "simulate.runs=3 simulate.frames=1 simulate.modes=24 simulate.size=24 "
    "simulate.wavenumber=2.5 patchify.size=8 patchify.max_patches=48 model.width=2 model.depth=2 "
    "train.max_epochs=12 train.early_stopping=null",
    "tags": "simulate.documents=60 simulate.labels=3 simulate.words=20 tokenize.max_terms=60 "
    "model.width=4 train.batch_size=8 train.lr=0.03 train.early_stopping=null",
    "table": "simulate.rows=120 model.width=4 model.blocks=1 train.batch_size=16 "
    "train.max_epochs=8 train.lr=0.03",
    "particles": "simulate.train=2 simulate.valid=1 simulate.test=1 simulate.steps=12 "
    "simulate.cells=8 model.latent=4 model.steps=1 train.max_epochs=12 train.early_stopping=null",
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
}
# Prints, for each task, what every absent key means; and each command's flags.
INTERFACE = """
import importlib, json, typer.main
from stages.cli import app
from stages.scaffold.init import known_tasks
from stages.scaffold.params_file import all_sections
absent = {
    task: {
        name: kind().model_dump(mode="json")
        for name, kind in all_sections(
            importlib.import_module(f"stages.{task}.project").SECTIONS
        ).items()
    }
    for task in known_tasks()
}
flags = {
    name: [flag for it in command.params for flag in it.opts if flag.startswith("--")]
    for name, command in typer.main.get_command(app).commands.items()
}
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
    (project / "params.yaml").write_text(text.replace("seconds: 60.0", "seconds: 0.0001"))
    with subprocess.Popen([sys.executable, "-m", "stages.train"], cwd=project) as process:
        while not any(int(it.stem[5:]) >= steps / 3 for it in project.glob("checkpoints/*/*.ckpt")):
            time.sleep(0.001)
        process.send_signal(signal.SIGTERM)
    shutil.copy(max(project.glob("checkpoints/*/*.ckpt")), folder)


def pin_task(release, task, project, folder):
    given, predicted, stores = FILES[task]
    settings = (f"--set={it}" for it in SETTINGS[task].split())
    stagewise("init", project, "--task", task, *settings, cwd=release)
    run("dvc", "repro", cwd=project)
    stores = [f"data/{name}" for name in stores.split()]
    keep(project, ["params.yaml", "models", "metrics", *stores, given], folder)
    flags = ["--threshold", "0.01"] if task == "xpoint" else []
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


def pin_guide(release, project, folder):
    guide = (release / "docs/adding-a-task.md").read_text()
    files = dict(re.findall(r"^`(\S+)`\n\n```\w+\n(.*?)^```", guide, re.MULTILINE | re.DOTALL))
    stagewise("init", project, "--task", "table", cwd=release)
    (project / "stages/ring").mkdir()
    for name, text in files.items():
        (project / name).write_text(text)
    run("dvc", "repro", cwd=project)
    stagewise("seeds", "2", cwd=project)
    run("git", "add", "--all", cwd=project)
    run("git", "commit", "--message", "Add the ring task", cwd=project)
    keep(project, [*files, "dvc.lock", "metrics", "models"], folder)
    (project / "params.yaml").write_text(files["params.yaml"].replace("lr: 0.01", "lr: 0.001"))
    run("dvc", "repro", cwd=project)
    keep(project, ["params.yaml", "dvc.lock", "metrics"], folder.with_name("guide_slower"))
    folder.with_name("report.md").write_text(stagewise("report", cwd=project))


def pin_array(release, scratch, folder):
    import numpy as np

    from tests.fields import gkyl_bytes

    (scratch / "a.gkyl").write_bytes(gkyl_bytes(np.arange(72.0).reshape(4, 6, 3), upper=[2, 3]))
    stagewise("convert", scratch / "a.gkyl", folder / "array.h5", cwd=release)


def main(release, folder):
    sys.path.insert(0, str(release))
    os.environ |= {"DVC_NO_ANALYTICS": "1", "OMP_NUM_THREADS": "1", "no_proxy": "127.0.0.1"}
    folder.mkdir()
    (folder / "interface.json").write_text(run(sys.executable, "-c", INTERFACE, cwd=release))
    with TemporaryDirectory() as name:
        scratch = Path(name)
        for task in SETTINGS:
            pin_task(release, task, scratch / task, folder / task)
        pin_generated(scratch / "tags", folder / "augmented")
        pin_guide(release, scratch / "guide", folder / "guide")
        pin_array(release, scratch, folder)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
