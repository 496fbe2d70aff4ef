"""Making batches in other processes, and hearing of it when they fail."""

import math
import os
import pickle
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_convert

from stagewise.core.console import NO_ROOM, UserError, lacks_memory
from stagewise.core.parallel import leave_with_parent
from stagewise.training.distributed.signals import STOPS

BURST_SECONDS = 0.02  # of making batches in a row
MOST_BUNDLED = 8
SHARED_BYTES = 2**19  # from which a tensor is worth a piece of shared memory


class Workers:
    """A loader whose workers start with its first pass, and serve every pass until it is closed."""

    def __init__(self, batches: Dataset[Any], draws: Any, count: int, pinned: bool) -> None:
        self._bundles = _Bundles(draws)
        self._loader: Any = DataLoader(
            _Packing(batches),
            batch_size=None,
            sampler=self._bundles,
            num_workers=count,
            pin_memory=pinned,
            worker_init_fn=_start,
            persistent_workers=True,
        )

    def __len__(self) -> int:
        return len(self._bundles.draws)

    def __iter__(self) -> Iterator[Any]:
        try:
            messages = iter(self._loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if "pickle" not in str(error):
                raise
            raise UserError(
                f"workers are spawned here, and so get the task's data by pickle ({error}); use "
                "no lambda, local function or open file there, or set runtime.workers: 0"
            ) from None
        for message in messages:
            if isinstance(message, Exception):
                raise message
            batches, seconds = message
            self._bundles.size = min(
                math.ceil(len(batches) * BURST_SECONDS / seconds), MOST_BUNDLED
            )
            yield from batches

    def close(self) -> None:
        """End the workers. A traceback would keep them, and Python would wait for them."""
        if self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()


@dataclass
class _Bundles:
    """The draws, several to a message if they are quickly made, as each message costs alike."""

    draws: Any
    size: int = 1

    def __iter__(self) -> Iterator[list[Any]]:
        remaining = iter(self.draws)
        while bundle := list(islice(remaining, self.size)):
            yield bundle


def _start(_worker: int) -> None:
    """Outlast a signal to the whole group, until the rank has saved, and not outlast the rank."""
    for stop in STOPS:
        signal.signal(stop, signal.SIG_IGN)
    leave_with_parent()


@dataclass
class _Packing(Dataset[Any]):
    """Batches that a worker packs itself, so that a failure reaches training as one line.

    If shared memory is full, torch would drop the batch, and training would wait for it for ever.
    """

    batches: Dataset[Any]

    def __getitem__(self, bundle: list[Any]) -> "_Packed | Exception":
        try:
            started = time.perf_counter()
            batches = [default_convert(self.batches[draws]) for draws in bundle]
            return _Packed(bytes(_SmallByValue.dumps((batches, time.perf_counter() - started))))
        except (UserError, MemoryError) as error:
            return MemoryError() if lacks_memory(error) else error
        except RuntimeError as error:
            if not (full := [it for it in map(os.strerror, NO_ROOM) if it in str(error)]):
                raise
            remedy = "give shared memory more room, or set runtime.workers: 0"
            return UserError(f"/dev/shm: cannot be written ({full[0]}); {remedy}")


class _SmallByValue(ForkingPickler):
    """Sends small tensors through the pipe. To share one costs each side half a millisecond."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            with suppress(TypeError, RuntimeError):  # such as bfloat16, which numpy lacks
                if value.nbytes < SHARED_BYTES:
                    return torch.from_numpy, (value.numpy(),)
        return NotImplemented


@dataclass
class _Packed:
    """What becomes the batches again in the process that it is sent to."""

    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)
