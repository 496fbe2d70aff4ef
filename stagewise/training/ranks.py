"""The processes that share a stage, what they tell one another, and how they fail together.

One process is a world too.
"""

import os
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
from torch import distributed, nn

from stagewise.core import console
from stagewise.core.console import UNWINDING, UserError, counted, note
from stagewise.training.devices import (
    Runtime,
    choose_devices,
    device_kind,
    share_threads,
    spare_the_main_thread,
    why_unusable,
)

T = TypeVar("T")

RENDEZVOUS = "STAGEWISE_RENDEZVOUS"
PATIENCE = timedelta(hours=2)  # for the slowest rank's share of a validation or test
STOPS = (*UNWINDING, signal.SIGINT)
LOST_PEER = 69  # the exit status of a rank whose peer has died
HEARTBEAT_SECONDS = 0.5
GRACE_SECONDS = 3  # for a rank that is not stuck to end by itself


@contextmanager
def handling_stops(handler: Callable[[int], object]) -> Iterator[None]:
    """Have each signal that asks for a stop call `handler` with its number."""
    before = {stop: signal.signal(stop, lambda number, _: handler(number)) for stop in STOPS}
    try:
        yield
    finally:
        for stop, previous in before.items():
            signal.signal(stop, previous)


@dataclass(frozen=True)
class World:
    """This process's place among the ranks."""

    devices: Sequence[torch.device]  # of this node
    rank: int = 0
    local_rank: int = 0
    size: int = 1
    nodes: int = 1

    @property
    def device(self) -> torch.device:
        return self.devices[self.local_rank]

    def __str__(self) -> str:
        if self.device.type == "cpu":
            each = f"cpu, {counted(torch.get_num_threads(), 'thread')}"
        else:
            each = ", ".join(map(str, dict.fromkeys(self.devices)))
        if self.device.type == "cuda":
            each += f": {torch.cuda.get_device_name(self.device)}"
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{counted(self.size, 'device')}{nodes} ({each})"

    def sum(self, *values: float) -> list[float]:
        """Return the sum of each value over the ranks, on every rank."""
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(totals)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        """Return rank 0's value, on every rank."""
        box: list[Any] = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the buffers of rank 0, whose batch normalisation is the model's."""
        for buffer in model.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


@contextmanager
def joined(runtime: Runtime) -> Iterator[World]:
    """Meet the other ranks that torchrun's variables tell of, and choose this one's device."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if size == 1:
        share_threads(runtime, 1)
        yield World(choose_devices(runtime, launched=1))
        return
    rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    console.quiet = rank > 0
    share_threads(runtime, local_size)
    kind = device_kind(runtime.accelerator)
    if kind == "cpu":
        spare_the_main_thread()
    backend = "cpu:gloo,cuda:nccl" if kind == "cuda" and torch.cuda.is_available() else "gloo"
    # While it waits for the others, no Python handler would get to run.
    handlers = {stop: signal.signal(stop, signal.SIG_DFL) for stop in STOPS}
    distributed.init_process_group(backend, os.environ.get(RENDEZVOUS), PATIENCE, size, rank)
    for stop, handler in handlers.items():
        signal.signal(stop, handler)
    with failing_together(PATIENCE):
        yield _settled(World(choose_devices(runtime, local_size), rank, local_rank, size), runtime)
    distributed.destroy_process_group()


def _settled(world: World, runtime: Runtime) -> World:
    """Count the nodes, which may differ in their ranks, and see that no two ranks share a GPU."""
    device, gpu = world.device, None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        gpu = str(torch.cuda.get_device_properties(device).uuid)
    hidden = bool(gpu) and len(set(world.devices)) < len(world.devices)
    local_ranks, gpus, any_hidden = zip(*world.gather((world.local_rank, gpu, hidden)), strict=True)
    nodes = local_ranks.count(0)
    if runtime.num_nodes not in (1, nodes):
        raise UserError(
            f"params.yaml: runtime.num_nodes is {runtime.num_nodes}, but the launcher started "
            f"{world.size} processes on {counted(nodes, 'node')}"
        )
    if any(gpus) and not gpu:
        cause = why_unusable() or "ask for one for each task"
        raise UserError(f"{socket.gethostname()}: has no GPU for rank {world.rank}; {cause}")
    if gpu and gpus.count(gpu) > 1:
        raise UserError(
            f"the launcher started {len(world.devices)} processes on {socket.gethostname()}, with "
            f"{counted(len(set(world.devices)), 'GPU')} among them; start one for each GPU"
        )
    if any(any_hidden):  # NCCL would fail to open a GPU that SLURM keeps from this process
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        note("each rank sees only its own GPU; with --gpus-per-node, gradients travel faster")
    return replace(world, nodes=nodes)


@contextmanager
def failing_together(patience: timedelta) -> Iterator[None]:
    """Tell this rank's failure and leave at once, or leave if another rank does.

    A rank that waits for a dead peer through NCCL hears nothing, runs no signal handler, and cannot
    take its process group down. So each has a thread that keeps in touch with the others.
    """
    done = threading.Event()
    try:
        group = distributed.new_group(timeout=patience, backend="gloo")
        heartbeat = threading.Thread(target=_heartbeat, args=(group, done), daemon=True)
        heartbeat.start()
        yield
        done.set()
        heartbeat.join()
    except BaseException as error:
        _leave(_report_failure(error))


def _heartbeat(group: distributed.ProcessGroup, done: threading.Event) -> None:
    finished = torch.zeros(1)
    try:
        while finished.item() < group.size():
            done.wait(HEARTBEAT_SECONDS)  # once it is done, the others set the pace
            distributed.all_reduce(finished.fill_(done.is_set()), group=group)
    except RuntimeError:
        if not done.wait(GRACE_SECONDS):
            _leave(_lost_peer())


def _report_failure(error: BaseException) -> int:
    """Print what ended this rank, and return its exit status."""
    lost = r"Connection (closed|reset)|Broken pipe|remote process"
    if isinstance(error, RuntimeError) and re.search(lost, str(error)):
        return _lost_peer()
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if message := console.as_message(error):
        console.tell_error(message)
        return 2
    with suppress(OSError):
        traceback.print_exception(error)
    return 1


def _lost_peer() -> int:
    console.say("error: another rank has stopped")
    return LOST_PEER


def _leave(status: int) -> NoReturn:
    """Skip Python's own ending, in which the process group would wait for the other ranks."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
