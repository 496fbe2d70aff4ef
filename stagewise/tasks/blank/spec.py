"""What the commands know of the blank task."""

from stagewise.core.scores import Judging
from stagewise.core.spec import TaskSpec

SPEC = TaskSpec(
    sections=lambda: {"evaluate": Judging},
    search_space={"train.lr": "0.0003..0.03:log", "model.width": [32, 64, 128, 256]},
)
