"""Documents as the tensors that a tagger takes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stagewise.tasks.tags.networks import Tagger, scores
from stagewise.tasks.tags.shards import Tokenized
from stagewise.tasks.tags.vocabulary import Vocabulary


class Batch(NamedTuple):
    tokens: Tensor  # [text, place], padded to the longest text
    counts: Tensor  # of each token, and 0 for padding
    targets: Tensor  # [text, label]


def collate(documents: Sequence[Tokenized], vocabulary: Vocabulary) -> Batch:
    """Pad texts into a batch. An encoder gets tokens in order, and the bag each with a count."""
    texts = [
        (it.tokens, 1) if vocabulary.encoder else np.unique(it.tokens, return_counts=True)
        for it in documents
    ]
    shape = len(texts), max(1, *(len(own) for own, _ in texts))
    tokens, counts = np.full(shape, vocabulary.tokenizer.padding), np.zeros(shape, np.float32)
    targets = np.zeros((len(texts), len(vocabulary.labels)), bool)
    for row, (own, its_counts) in enumerate(texts):
        tokens[row, : len(own)], counts[row, : len(own)] = own, its_counts
        targets[row, list(documents[row].labels)] = True
    return Batch(*map(torch.from_numpy, (tokens, counts, targets)))


def inference_batch(vocabulary: Vocabulary) -> int:
    return 8 if vocabulary.encoder else 128


def tagged(
    model: Tagger, vocabulary: Vocabulary, documents: Iterable[Tokenized]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each batch's margins, scores and targets, as [text, label] on the model's device."""
    documents, size = iter(documents), inference_batch(vocabulary)
    while some := list(islice(documents, size)):
        batch = collate(some, vocabulary)
        tokens, counts, targets = (it.to(model.output.bias.device) for it in batch)
        margins = model(tokens, counts)
        yield margins, scores(margins), targets


STEPS = 100
LOWEST = 5  # of the steps; the many false labels below it need not be counted
FEWEST_EXAMPLES = 10  # in validation, for a label to get a threshold of its own
Histogram = NDArray[np.int64]  # [(false, true), label, step], or without the label


def add_scores(histogram: Histogram, scores: Tensor, targets: Tensor) -> Histogram:
    places = ((scores >= LOWEST / STEPS) | targets).nonzero(as_tuple=True)
    steps = (scores[places].nan_to_num() * STEPS).long().clamp(max=STEPS - 1)
    where = [targets[places].long(), *([places[1]] if histogram.ndim == 3 else []), steps]
    np.add.at(histogram, tuple(index.cpu().numpy() for index in where), 1)
    return histogram


def empty_histogram(*labels: int) -> Histogram:
    return np.zeros((2, *labels, STEPS), np.int64)


def f1_by_step(histogram: Histogram) -> NDArray[np.float64]:
    false, hits = np.cumsum(histogram[..., ::-1], axis=-1)[..., ::-1]
    f1 = 2 * hits / np.maximum(hits + false + hits[..., :1], 1)
    f1[..., :LOWEST] = 0
    return f1


def choose_thresholds(histogram: Histogram, per_label: bool) -> tuple[float, list[float]]:
    """Choose the threshold with the best micro F1, and a threshold for each label."""
    one, f1 = float(_best(f1_by_step(histogram.sum(axis=1)))), f1_by_step(histogram)
    own = per_label & (histogram[1].sum(axis=1) >= FEWEST_EXAMPLES) & f1.any(axis=1)
    return one, np.where(own, _best(f1), one).tolist()


def _best(f1: NDArray[np.float64]) -> NDArray[np.float64]:
    """Pick the best threshold, and of equally good ones the nearest to one half."""
    nearest_first = np.argsort(abs(np.arange(STEPS) - STEPS / 2), kind="stable")
    return nearest_first[f1[..., nearest_first].argmax(axis=-1)] / STEPS
