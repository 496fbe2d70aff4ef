"""The `model` and `evaluate` sections."""

from pydantic import Field

from stages.params import Section


class Model(Section):
    latent: int = Field(32, ge=2, description="Numbers that describe a particle or a pair.")
    steps: int = Field(4, ge=1, description="Rounds of message passing; each reaches one radius.")
    hidden_layers: int = Field(1, ge=1, description="In each of the small networks.")
    history: int = Field(5, ge=1, description="Past velocities that the model sees.")
    noise: float = Field(
        1.0,
        ge=0,
        description="Random walk on the velocities in training, in standard deviations of the "
        "acceleration. It teaches a rollout to mend its own errors.",
    )


class Evaluate(Section):
    gravity: list[float] | None = Field(
        None,
        description="For the baseline: the acceleration per step along each axis, which is g·dt². "
        "Null takes that of the particles seen falling in train.",
    )
