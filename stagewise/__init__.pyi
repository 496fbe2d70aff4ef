from stagewise.api import (
    Error as Error,
    Frames as Frames,
    Model as Model,
    find as find,
    load as load,
    read_frames as read_frames,
    track as track,
)
from stagewise.core.console import say as say
from stagewise.core.params import Section as Section
from stagewise.core.scores import (
    Evaluation as Evaluation,
    Formula as Formula,
    Judging as Judging,
    Ratio as Ratio,
    Rival as Rival,
    mean_of as mean_of,
)
from stagewise.core.spec import (
    Command as Command,
    Converter as Converter,
    Description as Description,
)
from stagewise.core.splits import Twins as Twins
from stagewise.core.task import Request as Request, Task as Task
from stagewise.evaluation.samples import SampleEvaluation as SampleEvaluation
from stagewise.runner import guard_stage as guard_stage, run as run
from stagewise.supervised import Classification as Classification, Regression as Regression

__version__: str
HOMES: dict[str, str]  # the module of each name above
