"""Making batches in other processes, and hearing of it when they fail."""

import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import DataLoader, Dataset, default_convert

from stages.console import NO_ROOM, UserError, lacks_memory
from stages.engine.distributed.signals import ignore_stops


@dataclass(frozen=True)
class Workers:
    """A loader whose workers end with any error in it."""

    batches: Dataset[Any]
    draws: Any
    count: int

    def __len__(self) -> int:
        return len(self.draws)

    def __iter__(self) -> Iterator[Any]:
        options: Any = {"num_workers": self.count, "worker_init_fn": ignore_stops}
        loaded: Any = iter(DataLoader(_Packing(self.batches), None, sampler=self.draws, **options))
        try:
            yield from loaded
        finally:  # a traceback would keep them waiting, and Python would wait for them as it exits
            loaded._shutdown_workers()


@dataclass
class _Packing(Dataset[Any]):
    """Batches that a worker packs itself, so that a failure reaches training as one line.

    If shared memory is full, torch would drop the batch, and training would wait for it for ever.
    """

    batches: Dataset[Any]

    def __getitem__(self, draws: Any) -> "_OnArrival":
        try:
            packed = ForkingPickler.dumps(default_convert(self.batches[draws]))
        except (UserError, MemoryError) as error:
            return _OnArrival(_raise, MemoryError() if lacks_memory(error) else error)
        except RuntimeError as error:
            if not (full := [it for it in map(os.strerror, NO_ROOM) if it in str(error)]):
                raise
            remedy = "give shared memory more room, or set runtime.workers: 0"
            return _OnArrival(
                _raise, UserError(f"/dev/shm: cannot be written ({full[0]}); {remedy}")
            )
        return _OnArrival(pickle.loads, bytes(packed))


@dataclass
class _OnArrival:
    """What becomes `call(argument)` in the process that it is sent to."""

    call: Callable[[Any], Any]
    argument: object

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call, (self.argument,)


def _raise(error: Exception) -> None:
    raise error
