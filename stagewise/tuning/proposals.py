"""Optuna's part: the next trial's values, and whether it is worth going on with."""

import math
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState, create_trial

from stagewise.tuning.history import History, Trial
from stagewise.tuning.space import Range, Space

RANDOM_TRIALS, UNPRUNED_TRIALS = 6, 3
GRACE = 0.25  # of the shortest complete trial's epochs, in which none is pruned
STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.PRUNED}
MOST_ASKS = 50  # for values that no trial has had


class Proposal:
    """Follows from the history alone, so that a killed search proposes the same trial again."""

    def __init__(self, history: History, space: Space, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._history = space, history
        self._distributions = {key: _distribution(it) for key, it in space.items()}
        ends = [it.curve[-1][0] for it in history.trials if it.state == "complete"]
        self._study = optuna.create_study(
            direction="maximize" if history.metric.maximise else "minimize",
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS, seed=(seed * 1009 + len(history.trials)) % 2**32
            ),
            pruner=optuna.pruners.MedianPruner(
                UNPRUNED_TRIALS, n_warmup_steps=math.ceil(GRACE * min(ends, default=0))
            ),
        )
        self._longest = max(ends, default=0)
        self._study.add_trials(map(self._ended, history.trials))

    def values(self) -> dict[str, Any] | None:
        """Propose values that are new, or none if the space seems to have no more."""
        for _ in range(MOST_ASKS):
            self._trial = self._study.ask(self._distributions)
            values = {key: self._rounded(key, it) for key, it in self._trial.params.items()}
            if all(values != it.values for it in self._history.trials):
                return values
            self._study.sampler = optuna.samplers.RandomSampler(self._trial.number)
        return None

    def is_poor(self, epoch: int, best: float) -> bool:
        """Tell whether the trial's best so far is behind the median of the complete ones'."""
        self._trial.report(best, epoch)
        return self._trial.should_prune()

    def _ended(self, trial: Trial) -> optuna.trial.FrozenTrial:
        """Leave out a value beyond the space, as the first trial may have."""
        inside = {key: it for key, it in trial.values.items() if it in self._space[key]}
        curve = dict(trial.curve)
        if trial.state == "complete":  # one that stopped early stays as good as it was
            later = range(max(curve) + 1, self._longest + 1)
            curve |= dict.fromkeys(later, curve[max(curve)])
        return create_trial(
            state=STATES[trial.state],
            value=trial.score,
            params=inside,
            distributions={key: self._distributions[key] for key in inside},
            intermediate_values=curve,
        )

    def _rounded(self, key: str, value: Any) -> Any:
        return its.rounded(value) if isinstance(its := self._space[key], Range) else value


def _distribution(values: Range | list[Any]) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(values)
    if values.whole:
        return IntDistribution(int(values.low), int(values.high), values.log)
    return FloatDistribution(values.low, values.high, values.log)
