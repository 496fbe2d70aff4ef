"""The rival of the table task: gradient boosting or a linear model, as scikit-learn has them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from warnings import catch_warnings

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stagewise.core.scores import (
    Counts,
)
from stagewise.core.splits import SPLITS
from stagewise.tasks.table.boosting import affordable_rows, fit_early_stopped, trees_in_a_round
from stagewise.tasks.table.objectives import (
    Batch,
    Batches,
    Rule,
    choose_threshold,
    objective_of,
)
from stagewise.tasks.table.rows import (
    ROWS,
    Facts,
)
from stagewise.tasks.table.scoring import Scorer

Estimators = dict[str, Any]  # fitted ones of scikit-learn, by their descriptions
MOST_ROUNDS, MOST_TREES = 1000, 10_000
MOST_CODE = 254  # that boosting takes; rarer categories count as unseen
PENALTIES = (100, 10, 1, 0.1, 0.01)  # of the linear model
LEAST_PROBABILITY = 1e-7


class TableRival:
    """The simple method with the lowest validation loss, on the model's own inputs.

    scikit-learn is imported late, as that takes a second, and the scores are mostly in the cache.
    """

    name = "the better of gradient boosting and a linear model"

    def __init__(
        self,
        facts: Facts,
        threshold: Rule | float,
        units: Mapping[str, Sequence[int]],
        metrics: Sequence[str],
    ) -> None:
        self.units, self.metrics = units, metrics
        self.settings: Mapping[str, Any] = {"threshold": threshold}
        self.target = facts["target"]
        self.classifies = "classes" in self.target
        self.objective = objective_of(self.target)
        self.numbers = facts["numbers"]
        self.code_places = [self.numbers + place for place in range(len(facts["categories"]))]

    def fit(self) -> dict[str, Any]:
        train, valid, test = (Batches(ROWS, split) for split in SPLITS)
        most = affordable_rows(train.width, self.objective.outputs)
        train_rows, valid_rows = train.sampled(most), valid.sampled(most)
        estimators = self._fit_boosting(train_rows, valid_rows) | self._fit_linear(train_rows)

        inputs, answers = valid_rows
        outputs = {name: self._outputs(estimator, inputs) for name, estimator in estimators.items()}
        best = min(outputs, key=lambda name: self.objective.loss(outputs[name], answers).item())
        fitted_on = f"{len(train_rows[0]):,} of {len(train):,} rows"
        chosen: dict[str, Any] = {"method": best, "fitted_on": fitted_on}
        if self.objective.positive is not None:
            rule = self.settings["threshold"]
            chosen["threshold"] = choose_threshold(rule, self.target, outputs[best], answers)
        objective = objective_of(self.target, chosen.get("threshold", 0.5))
        self.scorer = Scorer(partial(self._outputs, estimators[best]), objective, test)
        return chosen

    def score(self, unit: str) -> Counts:
        return self.scorer.score(self.units[unit])

    def _fit_boosting(self, train: Batch, valid: Batch) -> Estimators:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer

        kind = HistGradientBoostingClassifier if self.classifies else HistGradientBoostingRegressor
        boosting = kind(
            max_iter=min(
                MOST_ROUNDS, max(MOST_TREES // trees_in_a_round(self.objective.outputs), 30)
            ),
            early_stopping=True,
            categorical_features=self.code_places or None,
            random_state=0,
        )
        capped = [(torch.from_numpy(self._capped(x.numpy())), y) for x, y in (train, valid)]
        fit_early_stopped(boosting, *capped)
        estimator = make_pipeline(FunctionTransformer(self._capped), boosting)
        return {f"boosting of {boosting.n_iter_} rounds": estimator}

    def _fit_linear(self, train: Batch) -> Estimators:
        from sklearn.compose import make_column_transformer
        from sklearn.linear_model import LogisticRegression, Ridge
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import OneHotEncoder

        x, y = (tensor.numpy() for tensor in train)
        one_hot = OneHotEncoder(handle_unknown="ignore")
        encoder = make_column_transformer((one_hot, self.code_places), remainder="passthrough")
        encoded = encoder.fit_transform(x).astype(float)
        estimators = {}
        for penalty in PENALTIES:
            if self.classifies:
                linear = LogisticRegression(C=1 / penalty, max_iter=300)
            else:
                linear = Ridge(penalty)
            with catch_warnings(action="ignore"):  # one that has not converged just loses
                linear.fit(encoded, y)
            estimators[f"linear with penalty {penalty}"] = make_pipeline(encoder, linear)
        return estimators

    def _capped(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        is_code = np.arange(inputs.shape[1]) >= self.numbers
        return np.where(is_code & (inputs > MOST_CODE), 0, inputs)

    def _outputs(self, estimator: Any, inputs: Tensor) -> Tensor:
        """Give an estimator's answers as a network would: [row, output]."""
        if not self.classifies:
            return torch.from_numpy(estimator.predict(inputs.numpy())).double()[:, None]
        probabilities = np.zeros((len(inputs), self.objective.outputs))
        probabilities[:, estimator.classes_.astype(int)] = estimator.predict_proba(inputs.numpy())
        return torch.from_numpy(probabilities).clamp(min=LEAST_PROBABILITY).log()
