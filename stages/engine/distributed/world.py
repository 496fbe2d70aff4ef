"""The processes that share a stage, and what they tell one another. One process is a world too."""

import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from stages import console
from stages.console import UserError, counted
from stages.engine.distributed.runtime import (
    Runtime,
    choose_devices,
    share_threads,
    spare_the_main_thread,
)

T = TypeVar("T")

RENDEZVOUS = "STAGEWISE_RENDEZVOUS"
LOST_PEER = 69  # the exit status of a rank whose peer has died
PATIENCE = timedelta(hours=2)  # for the slowest rank's share of a validation or test


@dataclass(frozen=True)
class World:
    devices: Sequence[torch.device]  # of this node
    rank: int = 0
    local_rank: int = 0
    size: int = 1

    @property
    def device(self) -> torch.device:
        return self.devices[self.local_rank]

    @property
    def nodes(self) -> int:
        return self.size // len(self.devices)

    def __str__(self) -> str:
        if self.device.type == "cpu":
            each = f"cpu, {counted(torch.get_num_threads(), 'thread')}"
        else:
            each = ", ".join(map(str, self.devices))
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
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
    world = World(choose_devices(runtime, launched=here), rank, local_rank, size)
    if size % here or runtime.num_nodes not in (1, world.nodes):
        raise UserError(
            f"params.yaml: runtime.num_nodes is {runtime.num_nodes}, but the launcher started "
            f"{size} processes, {here} on this node"
        )
    console.quiet = rank > 0
    share_threads(runtime, here)
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    else:
        spare_the_main_thread()
    backend = "cpu:gloo,cuda:nccl" if world.device.type == "cuda" else "gloo"
    try:
        # While it waits for the others, no Python handler would get to run.
        handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        distributed.init_process_group(backend, os.environ.get(RENDEZVOUS), PATIENCE, size, rank)
        signal.signal(signal.SIGTERM, handler)
        yield world
    except RuntimeError as error:
        if not re.search(r"Connection (closed|reset)|Broken pipe|remote process", str(error)):
            raise
        console.say("error: another rank has stopped")
        raise SystemExit(LOST_PEER) from None
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()
