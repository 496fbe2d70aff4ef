"""Free text as a few numbers: what a linear model of its terms makes of the target.

So the network, the trees and the rival all take a text as they take any other number. A row of
train gets the numbers of a model that was fitted without it, or they would seem too good.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.io.terms import Terms, TermTokenizer

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Fold = tuple[Mask, Mask]  # the known rows, and those that are asked

TERMS = Terms(max_words=512, punctuation=True, prefix=5, short_text=200, by_sign=True)
MOST_TERMS = 30_000
MOST_CLASSES = 10  # the commonest, that get a score each
PENALTIES = 1, 4, 16


@dataclass(frozen=True)
class TextModel:
    """A ridge regression on TF-IDF. The manifest and the model file store these fields."""

    terms: list[int]  # the sorted hashes
    rarities: list[float]  # for each token, from the padding on
    weights: list[list[float]]  # [score, token]

    @cached_property
    def _arrays(self) -> tuple[TermTokenizer, Array, Array]:
        return TermTokenizer(self.terms, TERMS), np.array(self.rarities), np.array(self.weights)

    def scores(self, texts: Sequence[str]) -> Array:
        """Give [text, score]. A text without a known term has zeros."""
        tokenizer, rarities, weights = self._arrays
        scores = np.zeros((len(texts), len(weights)))
        for row, text in enumerate(texts):
            tokens, tfidf = _tfidf(tokenizer, rarities, text)
            scores[row] = weights[:, tokens] @ tfidf
        return scores


def _tfidf(tokenizer: TermTokenizer, rarities: Array, text: str) -> tuple[NDArray[Any], Array]:
    tokens, counts = tokenizer.counted(tokenizer(text))
    values = (1 + np.log(counts)) * rarities[tokens]
    return tokens, values / (np.linalg.norm(values) or 1)


def answers_for_text(target: pd.Series) -> Array:
    """Give [row, score] to fit: a number's rank, which no outlier sways, or flags of classes."""
    if target.dtype == float:
        return target.rank(pct=True).to_numpy()[:, None]
    classes = target.value_counts(sort=False).sort_values(ascending=False, kind="stable").index
    scored = classes[1:] if len(classes) == 2 else classes[:MOST_CLASSES]
    return np.column_stack([target == name for name in scored]).astype(float)


def fit_text(
    texts: Sequence[str], answers: Array, folds: Sequence[Fold]
) -> tuple[TextModel, Array]:
    """Fit a model to each fold's known rows. Give their mean, and its answers for the asked ones.

    Those are [text, score], less the mean of the known rows' answers.
    """
    from scipy.sparse import csr_array
    from sklearn.linear_model import Ridge

    known_terms, counts = _common_terms(texts)
    tokenizer = TermTokenizer(known_terms, TERMS)
    rarities = tokenizer.rarities(len(texts), counts).astype(float).round(4)
    tokens, values = zip(*(_tfidf(tokenizer, rarities, text) for text in texts), strict=True)
    starts = np.cumsum([0, *map(len, tokens)], dtype=np.int32)
    entries = np.concatenate(values), np.concatenate(tokens, dtype=np.int32), starts
    inputs = csr_array(entries, (len(texts), tokenizer.size))

    def fit(known: Mask, penalty: float) -> Array:
        centred = answers[known] - answers[known].mean(axis=0)
        ridge = Ridge(penalty, fit_intercept=False, solver="sparse_cg", tol=1e-3)
        return ridge.fit(inputs[known], centred).coef_.reshape(-1, tokenizer.size)

    def error(penalty: float) -> float:
        known, asked = folds[0]
        said = inputs[asked] @ fit(known, penalty).T + answers[known].mean(axis=0)
        return float(np.square(said - answers[asked]).sum())

    penalty = min(PENALTIES, key=error)
    weights, held_out = [], np.zeros(answers.shape)
    for known, asked in folds:
        weights.append(fit(known, penalty))
        held_out[asked] = inputs[asked] @ weights[-1].T
    mean = np.mean(weights, axis=0).round(6)
    return TextModel(known_terms, rarities.tolist(), mean.tolist()), held_out


def _common_terms(texts: Iterable[str]) -> tuple[list[int], list[int]]:
    """List the commonest terms that are in two texts or more, and in how many each is."""
    hashes = [np.unique(TERMS.hashed(text)) for text in texts]
    hashes.append(np.zeros(2, np.uint32))  # so that there is always a term
    terms, counts = np.unique(np.concatenate(hashes), return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[: min(MOST_TERMS, (counts > 1).sum())]
    commonest.sort()
    return terms[commonest].tolist(), counts[commonest].tolist()
