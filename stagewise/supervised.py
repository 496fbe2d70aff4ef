"""Tasks that need only a Dataset of (input, target) pairs and a network."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from stagewise.core.console import UserError, counted, explaining, say
from stagewise.core.scores import Counts, Evaluation, Ratio
from stagewise.core.task import Request, Task
from stagewise.evaluation.samples import SampleEvaluation
from stagewise.io.tables import save_table
from stagewise.training.sampling import Batches, fixed_batches

SURVEYED, AT_ONCE = 4096, 64  # samples of train for the baseline, and samples in a batch
EXAMPLES = 4
MOST_SHOWN = 4  # numbers of one target, in samples.csv
MEAN_SCORE = {"score": 1}, {"scored": 1}


class Supervised(Task):
    """A task whose network maps a batch of inputs to outputs, scored beside a constant answer."""

    metric: ClassVar[str]
    valid_metrics: Mapping[str, Ratio]

    @abstractmethod
    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Give the metric of each target."""

    @abstractmethod
    def baseline(self, targets: Tensor) -> Tensor:
        """Give the metric of each target for the constant answer."""

    @abstractmethod
    def tally(self, targets: Tensor) -> Counter[Any]:
        """Count in targets of train what the constant answer follows from."""

    def validate(self, model: nn.Module, batch: Any) -> Counts:
        inputs, targets = self.pair(batch)
        scores = self.score(model(inputs).float(), targets)
        counts = {"score": scores.sum().item(), "scored": scores.numel()}
        if "tally" in self.facts:  # which is so in the test
            counts["baseline_score"] = self.baseline(targets).sum().item()
        return {**super().validate(model, batch), **counts}

    def calibrate(self, model: nn.Module) -> None:
        tally = Counter[Any]()
        for batch in fixed_batches(Batches.of(self, "train"), SURVEYED, AT_ONCE):
            inputs, targets = self.pair(batch)
            tally.update(self.tally(targets))
        values = inputs.double()
        self.facts["tally"] = dict(tally)
        self.facts["input"] = {
            "shape": list(inputs.shape[1:]),
            "dtype": str(inputs.dtype).removeprefix("torch."),
            "range": [values.min().item(), values.max().item()],
        }

    def example_input(self) -> Tensor:
        like = self.facts["input"]
        values = torch.empty(EXAMPLES, *like["shape"], dtype=torch.float64).uniform_(*like["range"])
        return values.to(getattr(torch, like["dtype"]))

    def evaluation(self, model: nn.Module) -> Evaluation:
        metric = self.valid_metrics[f"valid_{self.metric}"]
        constant = Ratio({"baseline_score": 1}, metric.denominator, metric.better)
        return SampleEvaluation(
            self, model, {self.metric: metric, f"baseline.{self.metric}": constant}
        )

    def answer(self, model: nn.Module, inputs: Any) -> np.ndarray:
        """Apply the network to inputs [sample, …], each as the Dataset would give it."""
        like, device = self.facts["input"], next(model.parameters()).device
        with explaining("the inputs", "are no array", TypeError, ValueError, RuntimeError):
            given = inputs if isinstance(inputs, Tensor) else torch.from_numpy(np.array(inputs))
        shapes = f"have the shape {tuple(given.shape)}, and a sample had {tuple(like['shape'])}"
        if given.ndim != len(like["shape"]) + 1:
            raise UserError(
                f"the inputs: {shapes}; put samples along a first axis, as x[None] does"
            )
        is_alike = list(given.shape[1:]) == like["shape"]
        with explaining("the inputs", shapes, *([] if is_alike else [RuntimeError])):
            dtype = getattr(torch, like["dtype"])
            outputs = [model(part.to(device, dtype)).float().cpu() for part in given.split(AT_ONCE)]
            return self.shown(torch.cat(outputs)).numpy()

    def predict(self, model: nn.Module, request: Request) -> None:
        """Answer npy files, with a row of CSV for each sample."""
        request.accept("arrays")
        request.require_csv()
        answers = []
        for path in request.inputs:
            with explaining(path, "is no npy file of numbers", ValueError):
                inputs = np.lib.format.open_memmap(path, "r")
            try:
                answers.append(np.asarray(self.answer(model, inputs)).reshape(len(inputs), -1))
            except UserError as error:
                raise UserError(f"{path}: {error}") from None
        if len({answer.shape[1] for answer in answers}) > 1:
            raise UserError("the inputs give outputs of different sizes; predict each by itself")
        rows = np.concatenate(answers)
        save_table(request.out, self.columns(rows.shape[1]), (row.tolist() for row in rows))
        say(f"predict: {counted(len(rows), 'sample')}{f' → {request.out}' if request.out else ''}")

    def shown(self, outputs: Tensor) -> Tensor:
        return outputs

    def columns(self, count: int) -> list[str]:
        return [f"prediction_{column}" for column in range(count)] if count > 1 else ["prediction"]

    def pair(self, batch: Any) -> tuple[Tensor, Tensor]:
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2
        if not is_pair or not all(map(torch.is_tensor, batch)):
            raise UserError(
                f"{type(self).__name__}: a sample must be (input, target), each a tensor, an array "
                "or a number; for anything else, derive from Task"
            )
        # numpy's and Python's numbers are float64, and a network's are not.
        inputs, targets = (part.float() if part.dtype == torch.float64 else part for part in batch)
        return inputs, targets


class Regression(Supervised):
    """Learns numbers by their squared error. The metric is `mae`, and the baseline train's mean."""

    metric = "mae"
    valid_metrics: Mapping[str, Ratio] = {"valid_mae": Ratio(*MEAN_SCORE, "lower")}

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, float]:
        inputs, targets = self.pair(batch)
        return self._errors(model(inputs).float(), targets).square().sum(), targets.numel()

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._errors(outputs, targets).abs()

    def baseline(self, targets: Tensor) -> Tensor:
        tally, columns = self.facts["tally"], _by_column(targets)
        means = [tally[column] / tally["rows"] for column in range(columns.shape[1])]
        return (columns - columns.new_tensor(means)).abs()

    def tally(self, targets: Tensor) -> Counter[Any]:
        columns = _by_column(targets)
        return Counter(dict([("rows", len(columns)), *enumerate(columns.sum(0).tolist())]))

    def sample_outcomes(self, model: nn.Module, batch: Any) -> Iterator[tuple[Any, ...]]:
        """Yield each sample's truth, prediction and mean absolute error, and their kind."""
        inputs, targets = self.pair(batch)
        outputs = model(inputs).float()
        losses = self._errors(outputs, targets).abs().reshape(len(targets), -1).mean(1).tolist()
        kind = "number" if targets[0].numel() == 1 else "numbers"
        true, predicted = (
            _summaries(part.reshape(len(targets), -1)) for part in (targets, outputs)
        )
        for outcome in zip(true, predicted, losses, strict=True):
            yield *outcome, kind

    def shown(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0] if outputs.shape[1:] == (1,) else outputs

    def _errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Subtract without broadcasting, which would set every output against every target."""
        if outputs.squeeze().shape != targets.squeeze().shape:
            raise UserError(
                f"{type(self).__name__}: the network gives {tuple(outputs.shape)} for targets of "
                f"{tuple(targets.shape)}; give its last layer one output for each number"
            )
        return outputs.reshape(targets.shape) - targets


def _summaries(values: Tensor) -> list[Any]:
    """Give each row of [sample, number] as its one number, as its few, or as their mean."""
    if values.shape[1] == 1:
        return values[:, 0].tolist()
    if values.shape[1] > MOST_SHOWN:
        return [f"mean {mean:.4g}" for mean in values.float().mean(1).tolist()]
    return [f"({', '.join(f'{number:.4g}' for number in row)})" for row in values.tolist()]


def _by_column(targets: Tensor) -> Tensor:
    """Keep a vector's numbers apart, each with its own mean, and pool those of a picture."""
    return targets.float().reshape(-1, targets.shape[1] if targets.ndim == 2 else 1)


class Classification(Supervised):
    """Learns classes 0, 1, … from a logit for each. The baseline is train's most frequent."""

    metric = "accuracy"
    valid_metrics: Mapping[str, Ratio] = {"valid_accuracy": Ratio(*MEAN_SCORE, "higher")}

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, float]:
        inputs, targets = self.pair(batch)
        logits = model(inputs).float()
        if logits.ndim != 2 or logits.shape[1] < 2 or targets.numel() != len(logits):
            raise UserError(
                f"{type(self).__name__}: the network gives {tuple(logits.shape)} for targets of "
                f"{tuple(targets.shape)}; a sample needs one class number, and an output for each "
                "class, so two for yes and no"
            )
        # To look at the classes on a GPU, each step would have to wait for it.
        seen, classes = {*targets.flatten().tolist()} if targets.is_cpu else set(), logits.shape[1]
        if unknown := seen - {*range(classes)}:
            target = min(unknown)
            raise UserError(
                f"{type(self).__name__}: a target is {target:g}; with the network's {classes} "
                f"outputs, each must be one class number from 0 to {classes - 1}"
            )
        return -logits.log_softmax(1).gather(1, targets.long().reshape(-1, 1)).sum(), len(logits)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.argmax(1) == targets.flatten()

    def baseline(self, targets: Tensor) -> Tensor:
        return targets == Counter(self.facts["tally"]).most_common(1)[0][0]

    def tally(self, targets: Tensor) -> Counter[Any]:
        return Counter(targets.long().flatten().tolist())

    def sample_outcomes(self, model: nn.Module, batch: Any) -> Iterator[tuple[Any, ...]]:
        """Yield each sample's class, prediction and cross-entropy, their kind, and a confidence."""
        inputs, targets = self.pair(batch)
        logs = model(inputs).float().log_softmax(1).cpu().numpy()
        for true, row in zip(targets.long().flatten().tolist(), logs, strict=True):
            yield true, int(row.argmax()), abs(float(row[true])), "class", float(np.exp(row.max()))

    def shown(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def columns(self, count: int) -> list[str]:
        return [f"probability_{number}" for number in range(count)]
