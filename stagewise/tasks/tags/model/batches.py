"""Documents as the tensors that a tagger takes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagewise.tasks.tags.dataset.shards import Tokenized
from stagewise.tasks.tags.dataset.vocabulary import Vocabulary
from stagewise.tasks.tags.model.taggers import Tagger, scores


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
