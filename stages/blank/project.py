"""What the commands know of the task. Every command imports this file, so keep torch out of it."""

from stages.engine.description import Description
from stages.engine.scores import Judging
from stages.params import Section

DESCRIPTION = Description(
    predict=Section,  # a subclass's fields would be flags of `stagewise predict`
    sections=lambda: {"evaluate": Judging},
    headline=("valid_loss", "mae", "accuracy"),
    search_space={"train.lr": "0.0003..0.03:log", "model.width": [32, 64, 128, 256]},
)
