"""A project on the toy task, for tests that start, signal and kill real processes."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from ruamel.yaml import YAML

from tests.forking import Fork
from tests.projects import REPO, Project, stagewise

# 49 samples leave one for an epoch's last step: fewer than there are ranks.
STEPS_PER_EPOCH, STEPS = 5, 40
PARAMS = {
    "format_version": 2,
    "task": "toy",
    "seed": 0,
    "amp": {"dtype": "float32"},
    "model": {"stochastic": True},
    "train": {"batch_size": 12, "max_epochs": 8, "lr": 0.03, "early_stopping": None},
    "runtime": {"accelerator": "cpu", "checkpoint_seconds": 0.001, "workers": 0},
}
PIPELINE = {
    "train": {
        "cmd": "python -m stages.train",
        "params": ["task", "seed", "amp", "model", "train"],
        "deps": ["samples.txt", "stages"],
        "outs": ["models/model.pt"],
        "metrics": [{"metrics/train.json": {"cache": False}}],
    }
}
LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


class ToyProject(Project):
    @classmethod
    def create(cls, root):
        stagewise("init", root)
        (root / "stages/toy").mkdir()
        shutil.copy(REPO / "tests/toy_task.py", root / "stages/toy/task.py")
        (root / "samples.txt").write_text("49")
        YAML().dump(PARAMS, root / "params.yaml")
        YAML().dump({"stages": PIPELINE}, root / "dvc.yaml")
        project = cls(root)
        project.commit()
        return project

    def configure(self, **sections):
        for section, values in sections.items():
            for key, value in values.items():
                self.set(f"{section}.{key}", value)

    def forked(self, module, **env):
        """Run a stage in as many forked ranks as params.yaml asks for, and join their logs."""
        from stagewise.training.launch import local_rank_variables
        from stagewise.training.ranks import LOST_PEER

        count = max(YAML().load(self.root / "params.yaml")["runtime"].get("devices", 1), 1)
        with TemporaryDirectory() as folder:
            places = [local_rank_variables(rank, count, Path(folder)) for rank in range(count)]
            forks = [Fork("-m", f"stages.{module}", cwd=self.root, env=env | at) for at in places]
            ranks = [fork.wait() for fork in forks]
        failures = [rank.returncode for rank in ranks if rank.returncode]
        status = min(failures, key=lambda code: code == LOST_PEER, default=0)
        return subprocess.CompletedProcess(module, status, "", "".join(r.stderr for r in ranks))

    def train(self, trip=None, **env):
        """One run of the stage. With `trip`, see toy_task.trip, it is expected to fail."""
        env |= {"TOY_TRIP": trip} if trip else {}
        done = self.forked("train", **env)
        assert bool(done.returncode) == bool(trip), done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        self.await_no_process()
        return done

    def outcome(self):
        """Takes away all that an uninterrupted run must have alike."""
        curves = [(self.root / "metrics" / name).read_text() for name in ("loss.csv", "steps.csv")]
        weights = self.json("metrics/train.json")["weights_sha256"]
        for folder in ("metrics", "models"):
            shutil.rmtree(self.root / folder)
        return weights, *curves

    def checkpoints(self):
        return sorted(self.root.glob("checkpoints/*/*.ckpt"))

    def last_step(self):
        return int(self.checkpoints()[-1].stem.removeprefix("step_"))

    def processes(self, *arguments):
        """Every live process that works in this project, and has these arguments."""
        inside = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd().startswith(str(self.root)) and {*arguments} <= {
                    *process.cmdline()
                }:
                    inside.append(process)
        return inside

    def await_no_process(self):
        until(lambda: not self.processes())

    @contextmanager
    def training(self, *command, pause=0.25):
        """A command that has reached its first checkpoint. Its output is in `log` afterwards."""
        reports = self.root.parent / "reports"
        reports.mkdir(exist_ok=True)
        env = {**os.environ, "TOY_PAUSE": str(pause), "TOY_REPORTS": str(reports)}
        with (reports / "log").open("w") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            process = subprocess.Popen(command, cwd=self.root, env=env, **options)
        try:
            until(lambda: self.checkpoints() or process.poll() is not None)
            assert process.poll() is None, (reports / "log").read_text()
            process.ranks = [lines[0][0] for lines in read_reports(reports, "pids")]
            yield process
            process.wait(60)
            self.await_no_process()
            process.log = (reports / "log").read_text()
        finally:
            for leftover in self.processes():
                leftover.kill()


def read_reports(folder, name):
    """By rank, the values that the toy task reported."""
    files = sorted(folder.glob(f"{name}.*"))
    return [list(map(json.loads, path.read_text().splitlines())) for path in files]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
