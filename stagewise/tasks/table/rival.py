"""The rival: gradient boosting or a linear model, whichever has the lower loss on validation."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from warnings import catch_warnings

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stagewise.core.scores import Counts
from stagewise.tasks.table.batches import Batches
from stagewise.tasks.table.objectives import Rule, choose_threshold, objective_of
from stagewise.tasks.table.rows import ROWS
from stagewise.tasks.table.scoring import Scorer

Array = NDArray[Any]
MOST_ROWS, FEWEST_ROWS = 200_000, 5000
WORK = 20_000_000  # rows times inputs, times the classes if there are over two
MOST_ROUNDS, MOST_TREES = 1000, 10_000
MOST_CODE = 254  # that boosting takes; rarer categories count as unseen
STRENGTHS = (100, 10, 1, 0.1, 0.01)  # of the linear model's penalty
LEAST_CHANCE = 1e-7


class TableRival:
    name = "the better of gradient boosting and a linear model"
    settings: Mapping[str, Any]

    def __init__(
        self,
        facts: Mapping[str, Any],
        threshold: Rule | float,
        units: Mapping[str, Sequence[int]],
        metrics: Sequence[str],
    ) -> None:
        self.target, self.numbers = facts["target"], facts["numbers"]
        self.classifies = "classes" in self.target
        self.objective, self.rule = objective_of(self.target), threshold
        self.units, self.metrics, self.settings = units, metrics, {"threshold": threshold}

    def fit(self) -> dict[str, Any]:
        train, valid, test = (Batches(ROWS, split) for split in ("train", "valid", "test"))
        trees = self.objective.outputs if self.objective.outputs > 2 else 1  # in a round
        most = int(np.clip(WORK // (train.width * trees), FEWEST_ROWS, MOST_ROWS))
        known, (inputs, answers) = train.sampled(most), valid.sampled(most)
        fitted = dict(self._fitted(trees, *(it.numpy() for it in (*known, inputs, answers))))
        outputs = {name: self._outputs(it, inputs) for name, it in fitted.items()}
        best = min(fitted, key=lambda it: self.objective.loss(outputs[it], answers).item())
        chosen: dict[str, Any] = {
            "method": best,
            "fitted_on": f"{len(known[0]):,} of {len(train):,} rows",
        }
        objective = self.objective
        if objective.outputs == 2:
            threshold = choose_threshold(self.rule, self.target, outputs[best], answers)
            objective, chosen = (
                objective_of(self.target, threshold),
                {**chosen, "threshold": threshold},
            )
        self.scorer = Scorer(partial(self._outputs, fitted[best]), objective, test)
        return chosen

    def score(self, unit: str) -> Counts:
        return self.scorer.score(self.units[unit])

    def _fitted(
        self, trees: int, x: Array, y: Array, valid_x: Array, valid_y: Array
    ) -> Iterator[tuple[str, Any]]:
        # Imported here, because it takes a second, and the rival is mostly fitted already.
        from sklearn import compose, ensemble, linear_model, pipeline, preprocessing

        coded = list(range(self.numbers, x.shape[1]))
        capped = preprocessing.FunctionTransformer(self._capped)
        kind = getattr(
            ensemble, f"HistGradientBoosting{'Classifier' if self.classifies else 'Regressor'}"
        )
        boosting = kind(
            max_iter=min(MOST_ROUNDS, max(MOST_TREES // trees, 30)),
            early_stopping=True,
            categorical_features=coded or None,
            random_state=0,
        )
        seen = np.isin(valid_y, y) | (not self.classifies)
        stopping = (valid_x[seen], valid_y[seen]) if seen.any() else (x, y)
        boosting.fit(self._capped(x), y, X_val=self._capped(stopping[0]), y_val=stopping[1])
        yield f"boosting of {boosting.n_iter_} rounds", pipeline.make_pipeline(capped, boosting)

        one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore"), coded
        encoder = compose.make_column_transformer(one_hot, remainder="passthrough")
        encoded = encoder.fit_transform(x).astype(float)
        for strength in STRENGTHS:
            linear = linear_model.Ridge(strength)
            if self.classifies:
                linear = linear_model.LogisticRegression(C=1 / strength, max_iter=300)
            with catch_warnings(action="ignore"):  # one that has not converged just loses
                linear.fit(encoded, y)
            yield f"linear with penalty {strength}", pipeline.make_pipeline(encoder, linear)

    def _capped(self, inputs: Array) -> Array:
        is_code = np.arange(inputs.shape[1]) >= self.numbers
        return np.where(is_code & (inputs > MOST_CODE), 0, inputs)

    def _outputs(self, estimator: Any, inputs: Tensor) -> Tensor:
        if not self.classifies:
            return torch.from_numpy(estimator.predict(inputs.numpy())).double()[:, None]
        chances = np.zeros((len(inputs), self.objective.outputs))
        chances[:, estimator.classes_.astype(int)] = estimator.predict_proba(inputs.numpy())
        return torch.from_numpy(chances).clamp(min=LEAST_CHANCE).log()
