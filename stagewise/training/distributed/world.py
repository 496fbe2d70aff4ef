"""The processes that share a stage, and what they tell one another. One process is a world too."""

import os
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from stagewise.core import console
from stagewise.core.console import UserError, counted, note
from stagewise.training.distributed.failure import failing_together
from stagewise.training.distributed.gpus import why_unusable
from stagewise.training.distributed.runtime import (
    Runtime,
    choose_devices,
    device_kind,
    share_threads,
    spare_the_main_thread,
)
from stagewise.training.distributed.signals import STOPS

T = TypeVar("T")

RENDEZVOUS = "STAGEWISE_RENDEZVOUS"
PATIENCE = timedelta(hours=2)  # for the slowest rank's share of a validation or test


@dataclass(frozen=True)
class World:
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
    size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if size == 1:
        share_threads(runtime, 1)
        yield World(choose_devices(runtime, launched=1))
        return
    rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    console.quiet = rank > 0
    share_threads(runtime, here)
    if (kind := device_kind(runtime.accelerator)) == "cpu":
        spare_the_main_thread()
    backend = "cpu:gloo,cuda:nccl" if kind == "cuda" and torch.cuda.is_available() else "gloo"
    # While it waits for the others, no Python handler would get to run.
    handlers = {stop: signal.signal(stop, signal.SIG_DFL) for stop in STOPS}
    distributed.init_process_group(backend, os.environ.get(RENDEZVOUS), PATIENCE, size, rank)
    for stop, handler in handlers.items():
        signal.signal(stop, handler)
    with failing_together(PATIENCE):
        yield _settled(World(choose_devices(runtime, here), rank, local_rank, size), runtime)
    distributed.destroy_process_group()


def _settled(world: World, runtime: Runtime) -> World:
    """Count the nodes, which may differ in their ranks, and see that no two ranks share a GPU."""
    device, gpu = world.device, None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        gpu = str(torch.cuda.get_device_properties(device).uuid)
    hidden = bool(gpu) and len(set(world.devices)) < len(world.devices)
    local_ranks, gpus, any_hidden = zip(*world.gather((world.local_rank, gpu, hidden)), strict=True)
    if runtime.num_nodes not in (1, nodes := local_ranks.count(0)):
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
