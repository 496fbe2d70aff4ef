"""The two ways to a frame's sites for `track`: by the finder, and by a trained model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.field.frame import Frame
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.labels.finder import Finder
from stagewise.tasks.xpoint.spec import TrackFlags
from stagewise.tasks.xpoint.tracking.sites import Sites, sites_of

Survey = Callable[[Frame, float], tuple[Frame, Sites]]  # takes the time; gives the frame as seen


def surveying(flags: TrackFlags, finder: Finder) -> AbstractContextManager[Survey]:
    return _by_model(flags.model, flags) if flags.model else nullcontext(_by_finder(finder))


def _by_finder(finder: Finder) -> Survey:
    def survey(frame: Frame, time: float) -> tuple[Frame, Sites]:
        found = finder.every_null(frame)
        return found.frame, sites_of(found, time, finder.options.min_depth or 0, None)

    return survey


@contextmanager
def _by_model(path: Path, flags: TrackFlags) -> Iterator[Survey]:
    from stagewise.tasks.xpoint.restoring.method import locate
    from stagewise.tasks.xpoint.restoring.network import Restorer
    from stagewise.training.model_file import predicting  # which imports torch

    with predicting(path, flags.device or "auto") as trained:
        if not isinstance(model := trained.model, Restorer):
            raise UserError(
                f"{path}: a flux needs a restored field, which this model does not give; train "
                "an X-point model with model.target: field"
            )
        facts = trained.task.facts
        depth = facts["min_depth"] if flags.min_depth is None else flags.min_depth
        score = facts["threshold"] if flags.threshold is None else flags.threshold

        def survey(frame: Frame, time: float) -> tuple[Frame, Sites]:
            frame, points = locate(model, {**facts, "min_depth": 0}, frame, "XO", None)
            return frame, sites_of(Found(frame, points), time, depth, score)

        yield survey
