"""Boosted trees for the ensemble to be blended with. scikit-learn fits them, and torch runs them.

They find the steps and exceptions that a network smooths over, and no extreme row takes them far.
As tensors they travel in the model file, which loads without running any code.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stagewise.tasks.table.objectives import Batch

DEPTH = 5
RATE, PATIENCE = 0.06, 40
MOST_ROUNDS, MOST_TREES = 1000, 5000  # more than two classes take a tree each in a round
MOST_CLASSES = 100
FEWEST_FITTED, MOST_FITTED = 5000, 200_000  # rows
WORK = 20_000_000  # rows times inputs, times the trees of a round
THREADED_CELLS = 2_000_000  # with fewer, threads mostly wait for one another
ENCODED_CLASSES = 4  # the commonest, whose shares stand for a category
FEW_CATEGORIES = 10  # have so many rows each that a row's own answer hardly moves their means
ENCODING_FOLDS = 5
ABSENT = -16.0  # the logit of a class that train lacks
SHARES = np.linspace(0, 1, 11)
STANDARD_ERRORS = 1.5  # by which validation must prefer a share to one that is nearer to a half


class Trees(nn.Module):
    """Maps [row, input] to [row, output] by the tensors of `fit_trees`."""

    means: Tensor  # [code, mean]: what stands for a category, for all columns end to end
    first_codes: Tensor  # where each column's start
    features: Tensor  # [node], as are the next two
    thresholds: Tensor
    values: Tensor
    branches: Tensor  # [node, (left, right)]; a leaf leads to itself
    roots: Tensor  # [round, tree]
    outputs: Tensor  # [tree]: the output that each adds to
    biases: Tensor  # [output]

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        numbers, codes = rows.tensor_split([rows.shape[1] - len(self.first_codes)], dim=1)
        inputs = torch.cat([numbers, self.means[codes.long() + self.first_codes].flatten(1)], dim=1)
        nodes = self.roots.flatten().expand(len(rows), -1)
        for _ in range(DEPTH):
            is_right = inputs.gather(1, self.features.take(nodes)) > self.thresholds.take(nodes)
            nodes = self.branches.take(2 * nodes + is_right)
        outputs = self.biases.repeat(len(rows), 1)
        outputs[:, self.outputs] += self.values.take(nodes).view(-1, *self.roots.shape).sum(dim=1)
        return outputs


def trees_in_a_round(outputs: int) -> int:
    return outputs if outputs > 2 else 1


def affordable_rows(inputs: int, outputs: int) -> int:
    return int(np.clip(WORK // (inputs * trees_in_a_round(outputs)), FEWEST_FITTED, MOST_FITTED))


def fit_early_stopped(boosting: Any, train: Batch, valid: Batch) -> None:
    """Fit scikit-learn's boosting, which cannot stop early on a class that it has not seen."""
    from sklearn.base import is_classifier
    from threadpoolctl import threadpool_limits

    x, y = (tensor.numpy() for tensor in train)
    valid_x, valid_y = (tensor.numpy() for tensor in valid)
    if is_classifier(boosting):
        seen = np.isin(valid_y, y)
        valid_x, valid_y = (valid_x[seen], valid_y[seen]) if seen.any() else (x, y)
    with threadpool_limits(1 if x.size < THREADED_CELLS else None, "openmp"):
        boosting.fit(x, y, X_val=valid_x, y_val=valid_y)


def fit_trees(train: Batch, valid: Batch, categories: list[int], outputs: int) -> dict[str, Tensor]:
    """Fit boosting for one number, or for that many classes, and give it as `Trees` takes it."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    (inputs, answers), numbers = train, train[0].shape[1] - len(categories)
    means, held_out = _category_means(inputs[:, numbers:].long(), categories, answers, outputs)
    first_codes = torch.tensor([0, *(count + 1 for count in categories)]).cumsum(0)[:-1]
    valid_means = means[valid[0][:, numbers:].long() + first_codes].flatten(1)

    rounds = min(MOST_ROUNDS, MOST_TREES // trees_in_a_round(outputs))
    kind = HistGradientBoostingClassifier if outputs > 1 else HistGradientBoostingRegressor
    boosting = kind(
        learning_rate=RATE * (MOST_ROUNDS / rounds) ** 0.5,
        max_iter=rounds,
        max_depth=DEPTH,
        max_features=0.25,
        min_samples_leaf=5,
        l2_regularization=3,
        early_stopping=True,
        n_iter_no_change=PATIENCE,
        random_state=0,
    )
    fit_early_stopped(
        boosting,
        (torch.cat([inputs[:, :numbers], held_out], dim=1), answers),
        (torch.cat([valid[0][:, :numbers], valid_means], dim=1), valid[1]),
    )
    return {"means": means, "first_codes": first_codes, **as_tensors(boosting, outputs)}


def _category_means(
    codes: Tensor, categories: list[int], answers: Tensor, outputs: int
) -> tuple[Tensor, Tensor]:
    """Give each category's shrunk mean answers, and each row's as the other rows have them."""
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import TargetEncoder

    targets = [answers.double()]
    if outputs > 2:
        commonest = answers.long().bincount().argsort(descending=True, stable=True)
        targets = [(answers == code).double() for code in commonest[:ENCODED_CLASSES]]
    folds = KFold(min(ENCODING_FOLDS, len(answers)), shuffle=True, random_state=0)
    means, held_out = [np.zeros((0, len(targets)))], [np.zeros((len(answers), 0))]
    for column, count in zip(codes.T.numpy()[..., None], categories, strict=True):
        by_target = []
        for target in targets:
            encoder = TargetEncoder(target_type="continuous", cv=folds)
            by_others = encoder.fit_transform(column, target.numpy())
            by_target.append(encoder.transform(np.arange(count + 1)[:, None]))
            held_out.append(encoder.transform(column) if count <= FEW_CATEGORIES else by_others)
        means.append(np.hstack(by_target))
    by_row = np.hstack(held_out)
    return torch.from_numpy(np.vstack(means)).float(), torch.from_numpy(by_row).float()


def as_tensors(boosting: Any, outputs: int) -> dict[str, Tensor]:
    """Put the trees of the best round and those before end to end. Their arrays are not public."""
    best = max(int(np.argmax(boosting.validation_score_)), 1)
    rounds = boosting._predictors[:best]
    trees = [tree.nodes for trees_of_round in rounds for tree in trees_of_round]
    sizes = np.array([len(tree) for tree in trees])
    nodes, roots = np.concatenate(trees), sizes.cumsum() - sizes
    branches = np.column_stack([nodes["left"], nodes["right"]]) + roots.repeat(sizes)[:, None]
    is_leaf = nodes["is_leaf"].astype(bool)
    branches[is_leaf] = np.flatnonzero(is_leaf)[:, None]

    classes = getattr(boosting, "classes_", np.zeros(1)).astype(int)
    with_trees = classes[-len(rounds[0]) :]  # of two classes, the first has a logit of 0
    biases = np.full(outputs, ABSENT)
    biases[classes] = 0
    biases[with_trees] = boosting._baseline_prediction.ravel()
    arrays = {
        "features": nodes["feature_idx"].astype(np.int64),
        "thresholds": _rounded_down(nodes["num_threshold"]),
        "values": nodes["value"].astype(np.float32),
        "branches": branches,
        "roots": roots.reshape(len(rounds), -1),
        "outputs": with_trees,
        "biases": biases.astype(np.float32),
    }
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _rounded_down(values: NDArray[np.float64]) -> NDArray[np.float32]:
    nearest = values.astype(np.float32)
    return np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def blend(by_network: Tensor, by_trees: Tensor, share: float) -> Tensor:
    """Average two [row, output] numbers, or the probabilities of two sets of logits."""
    if by_network.shape[1] == 1:
        return torch.lerp(by_network, by_trees, share)
    weights = by_network.new_tensor([1 - share, share]).log()[:, None, None]
    return (torch.stack([by_network, by_trees]).log_softmax(dim=2) + weights).logsumexp(dim=0)


def choose_share(losses: NDArray[np.float64]) -> float:
    """Choose the trees' share from [SHARES, row]: the nearest to a half that is not clearly worse.

    The best on validation would be too far from a half, as few rows show how either goes wrong.
    """
    excess = losses - losses[losses.mean(axis=1).argmin()]
    noise = STANDARD_ERRORS * excess.std(axis=1) / np.sqrt(losses.shape[1])
    good = SHARES[excess.mean(axis=1) <= noise]
    return round(float(good[np.abs(good - 0.5).argmin()]), 1)
