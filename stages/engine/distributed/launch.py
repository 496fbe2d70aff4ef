"""Starting a stage's ranks. However they start, each finds its place in torchrun's variables."""

import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from stages.console import UserError, explaining, say
from stages.engine.distributed.runtime import Runtime, choose_devices
from stages.engine.distributed.signals import POLL_SECONDS, handling_stops, stop_with, stop_with_dvc
from stages.engine.distributed.world import LOST_PEER, RENDEZVOUS, World, joined

STARTER = "STAGEWISE_STARTER"  # host:pid of the stage process that started this one
NOTICE_SECONDS = 30  # for the other ranks and their workers to end once one has failed
GRACE_SECONDS = 60  # for them to finish a checkpoint after that


def on_every_rank(module: str, runtime: Runtime, work: Callable[[World], None]) -> None:
    """Do `work` if this process is a rank, and otherwise start `module` again as the ranks."""
    _stop_with_starter()
    started = STARTER in os.environ
    # Under dvc, a step that this stage did not start is an interactive shell.
    if started or "DVC_STAGE" not in os.environ:
        _adopt_slurm_step()
    command = [sys.executable, "-m", module]
    is_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if runtime.launcher and not started and not is_rank:
        _supervise([*_launcher(runtime.launcher), *command], [{}])
    elif not is_rank and runtime.num_nodes > 1:
        raise UserError(
            f"params.yaml: runtime.num_nodes is {runtime.num_nodes}, and nothing started the other "
            "nodes; set runtime.launcher, such as srun"
        )
    elif not is_rank and (count := len(choose_devices(runtime))) > 1:
        with tempfile.TemporaryDirectory() as folder:
            _supervise(command, [_local_rank(rank, count, Path(folder)) for rank in range(count)])
    else:
        with joined(runtime) as world:
            work(world)


def _stop_with_starter() -> None:
    host, _, pid = os.environ.get(STARTER, "").rpartition(":")
    if host == socket.gethostname():  # ranks on other hosts hear of it from these
        stop_with(int(pid))
    elif not host:
        stop_with_dvc()


def _launcher(text: str) -> list[str]:
    with explaining("params.yaml", f"runtime.launcher cannot be {text!r}", ValueError):
        program, *arguments = shlex.split(os.path.expandvars(text))
    return [program, *arguments, *(["--no-python"] if Path(program).name == "torchrun" else [])]


def _local_rank(rank: int, count: int, folder: Path) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        RENDEZVOUS: (folder / "rendezvous").as_uri(),  # a file, so that no port can be taken
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
    }


def _adopt_slurm_step() -> None:
    """Become a rank if srun started this. A batch script lacks the variables of a job step."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "RANK" in os.environ:
        return
    from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

    slurm = SLURMEnvironment(auto_requeue=False)
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        LOCAL_RANK=os.environ["SLURM_LOCALID"],
        WORLD_SIZE=str(tasks),
        LOCAL_WORLD_SIZE=str(-(-tasks // int(os.environ["SLURM_STEP_NUM_NODES"]))),
        MASTER_ADDR=slurm.main_address,
        MASTER_PORT=str(slurm.main_port),
    )


def _supervise(command: Sequence[str], environments: Sequence[dict[str, str]]) -> None:
    """Run a process per environment, pass signals on, and outlive them all."""
    hushed = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # DDP advises against a flag that exact resume needs
    shared = {**hushed, **os.environ, STARTER: f"{socket.gethostname()}:{os.getpid()}"}
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int) -> None:
        for child in children:
            child.send_signal(number)

    try:
        with handling_stops(pass_on):
            for own in environments:
                children.append(subprocess.Popen(command, env=shared | own))
            _await(children, math.inf, or_a_failure=True)
            _await(children, NOTICE_SECONDS)
            for child in children:
                child.terminate()
            _await(children, GRACE_SECONDS)
    finally:
        for child in children:
            child.kill()
            child.wait()
    # The rank that failed first matters, not those that lost it or were stopped for it.
    codes = (child.returncode for child in children if child.returncode)
    if failures := sorted(codes, key=lambda code: (code == LOST_PEER, abs(code))):
        if failures[0] < 0:
            say(f"error: a rank was ended by {signal.Signals(-failures[0]).name}")
        raise SystemExit(failures[0] if failures[0] > 0 else 128 - failures[0])


def _await(
    children: Sequence["subprocess.Popen[bytes]"], seconds: float, or_a_failure: bool = False
) -> None:
    """Wait for all of them to end, for at most that long."""
    deadline = time.monotonic() + seconds
    while None in (codes := [child.poll() for child in children]) and time.monotonic() < deadline:
        if or_a_failure and any(codes):
            return
        time.sleep(POLL_SECONDS / 5)
