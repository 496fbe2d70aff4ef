import numpy as np
from pydantic import Field
from torch import nn

from stages.engine.sample_evaluation import SampleEvaluation
from stages.engine.scores import mean_of
from stages.engine.task import Task
from stages.params import Section

# Of the counts that `validate` returns. The first is the main metric.
METRICS = {"mae": mean_of("error", "lower"), "baseline.mae": mean_of("baseline_error", "lower")}


class Model(Section):
    width: int = Field(64, ge=1, description="Numbers in the hidden layer.")


class Signals:
    def __init__(self, split):
        self.rows = np.load(f"data/{split}.npy", mmap_mode="r")

    def __len__(self):
        return len(self.rows)

    def sample(self, index, rng):
        signal, frequency = self.rows[index, :-1], self.rows[index, -1]
        return signal + 0.2 * rng.standard_normal(len(signal), np.float32), frequency


class Ring(Task):
    Settings = Model

    def dataset(self, split):
        return Signals(split)

    def build_model(self):
        if not self.facts:  # a new model; a saved one brings its facts along
            self.facts["mean"] = float(Signals("train").rows[:, -1].mean())
        width = self.settings.width
        return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 1))

    def errors(self, model, batch):
        signals, frequencies = batch
        return model(signals)[:, 0].float() + self.facts["mean"] - frequencies

    def loss(self, model, batch):
        errors = self.errors(model, batch)
        return errors.square().sum(), len(errors)

    def validate(self, model, batch):
        error = self.errors(model, batch).abs().sum().item()
        baseline = (batch[1] - self.facts["mean"]).abs().sum().item()
        return {**super().validate(model, batch), "error": error, "baseline_error": baseline}

    def evaluation(self, model):
        return SampleEvaluation(self, model, METRICS)


TASK = Ring
