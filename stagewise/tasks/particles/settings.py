"""The `model` section, and what is chosen from the data where it leaves a value open."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from stagewise.core.params import Section
from stagewise.tasks.particles.scene import PAIRWISE, Scene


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
    history: int | None = Field(
        None,
        ge=1,
        description="Past velocities that the model sees. Null is 2, or 1 where a pair force "
        "explains the data.",
    )
    noise: float | None = Field(
        None,
        ge=0,
        description="Random walk on the velocities in training, in standard deviations of the "
        "acceleration. Null is 1.5 times the share that a pair force leaves unexplained, up to 1.",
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
    follow the size of those errors, which is about what a pair force leaves unexplained. Where it
    leaves little, more rounds only cost time, and a past acceleration feeds back until it grows.
    """
    steps, history, pushforward = (1, 1, 2) if scene.unexplained < PAIRWISE else (4, 2, 16)
    noise = min(float(f"{1.5 * scene.unexplained:.3g}"), 1.0)
    return Choices(
        decodes_pairs=settings.architecture == "pairs",
        steps=settings.steps or steps,
        history=settings.history or history,
        noise=noise if settings.noise is None else settings.noise,
        pushforward=pushforward if settings.pushforward is None else settings.pushforward,
        position=settings.position or scene.force_varies,
    )
