"""The curves under metrics/, and a logger, which both grow while training runs."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch.loggers import Logger

from stagewise.core.console import UserError
from stagewise.core.metric_files import EPOCHS, STEPS
from stagewise.io.tables import save_table
from stagewise.training.job import Job
from stagewise.training.logging.loggers import Log, open_log
from stagewise.training.state import TrainState

SECONDS = 1  # between two writes


@dataclass
class Live:
    """Shows a run's record as it grows."""

    log: Log | None
    record: TrainState | None = None
    _rows: int = -1  # that were written last
    _written: float = -math.inf  # when, by the monotonic clock

    @property
    def logger(self) -> Logger | None:
        return self.log.logger if self.log else None

    def __call__(self, record: TrainState, is_last: bool) -> None:
        self.record = record
        if is_last or time.monotonic() - self._written >= SECONDS:
            self.write()

    def write(self) -> None:
        if (record := self.record) and self._rows != len(record.steps) + len(record.epochs):
            save_curves(record)
            if self.log:
                self.log.catch_up(record)
            self._rows, self._written = len(record.steps) + len(record.epochs), time.monotonic()


@contextmanager
def watching(job: Job, resume_folder: Path) -> Iterator[Live]:
    """Show the run until the block ends, and then up to its last row, however it ends."""
    live, status = Live(open_log(job, resume_folder)), "failed"
    try:
        yield live
        live.write()
        status = "success"
    finally:
        with suppress(UserError):  # which would hide why the run has ended
            live.write()
        if live.log:
            live.log.close(status)


def save_curves(record: TrainState) -> None:
    """Write each curve whole, so that a resume can neither lose a row nor double one."""
    for path, rows in ((EPOCHS, record.epochs), (STEPS, record.steps)):
        if rows:
            save_table(path, list(rows[0]), (list(row.values()) for row in rows))
        else:
            path.unlink(missing_ok=True)  # of another run
