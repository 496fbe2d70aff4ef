"""The `model` section, and what is chosen from the data where it leaves a value open."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from stagewise.core.params import Section
from stagewise.tasks.particles.scene import PAIRWISE, Scene

NOISE = 0.5  # if a pair force explains nothing


class Model(Section):
    architecture: Literal["pairs", "gns"] = Field(
        "pairs",
        description="With pairs, the network gives a force for each pair, and so conserves "
        "momentum. With gns, it gives an acceleration for each particle.",
    )
    latent: int = Field(32, ge=2, description="Size of a particle's or a pair's latent vector.")
    steps: int | None = Field(
        None,
        ge=1,
        description="Rounds of message passing; each reaches one radius. Null is 4, or 1 where a "
        "pair force explains the data.",
    )
    hidden_layers: int = Field(1, ge=1, description="Hidden layers in each small network.")
    history: int = Field(2, ge=1, description="Past velocities that the model sees.")
    noise: float | None = Field(
        None,
        ge=0,
        description="Random walk on the velocities in training, in standard deviations of the "
        "acceleration. Null is half the share that a pair force leaves unexplained.",
    )
    pushforward: int | None = Field(
        None,
        ge=0,
        description="The most steps that the model takes by itself before a step that it learns "
        "from. Null is 16, or 2 where a pair force explains the data.",
    )
    position: bool = Field(
        False,
        description="Show the model where each particle is, so that it can learn a force that "
        "varies with place. A data set with a force.py turns it on.",
    )


@dataclass(frozen=True)
class Choices:
    """The settings that may depend on the data, with none left open. A model file keeps them."""

    decodes_pairs: bool
    steps: int
    history: int
    noise: float
    pushforward: int
    position: bool


def choose(settings: Model, scene: Scene) -> Choices:
    """Fill in the open settings.

    Noise and pushforward teach a model to mend its own errors, and both act as friction. So they
    follow the size of those errors, which is about what a pair force leaves unexplained.
    """
    is_pairwise = scene.unexplained < PAIRWISE
    noise, pushforward = NOISE * scene.unexplained, 2 if is_pairwise else 16
    return Choices(
        decodes_pairs=settings.architecture == "pairs",
        steps=settings.steps or (1 if is_pairwise else 4),
        history=settings.history,
        noise=float(f"{noise:.2g}") if settings.noise is None else settings.noise,
        pushforward=pushforward if settings.pushforward is None else settings.pushforward,
        position=settings.position or scene.force_varies,
    )
