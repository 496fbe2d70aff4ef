"""Permutation importance: how much the validation loss rises when a column is shuffled."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from stagewise.tasks.table.model.batches import Batches
from stagewise.tasks.table.model.objectives import Objective
from stagewise.tasks.table.scoring.scorer import Answerer

MOST_CELLS, FEWEST_ROWS, MOST_ROWS = 100_000, 100, 2000
MOST_COLUMNS = 64
SHUFFLES = 3


def importances(
    answerer: Answerer, objective: Objective, valid: Batches, places: Mapping[str, range]
) -> dict[str, list[float]]:
    """Give each shuffle's rise of the loss, as a share of the loss, for the columns in order.

    A wide table is first shuffled in groups of columns, of which the strongest quarter stay.
    """
    inputs, answers = valid.sampled(int(np.clip(MOST_CELLS // valid.width, FEWEST_ROWS, MOST_ROWS)))
    rng, loss = np.random.default_rng(0), objective.loss(answerer(inputs), answers).item()

    def rise(names: Sequence[str]) -> float:
        own, shuffled = [place for name in names for place in places[name]], inputs.clone()
        shuffled[:, own] = inputs[:, own][torch.from_numpy(rng.permutation(len(inputs)))]
        return objective.loss(answerer(shuffled), answers).item() / (loss or 1) - 1

    names = list(places)
    while len(names) > MOST_COLUMNS:
        groups = sorted((names[n::MOST_COLUMNS] for n in range(MOST_COLUMNS)), key=rise)
        names = [name for group in groups[-MOST_COLUMNS // 4 :] for name in group]
    rises = {name: [rise([name]) for _ in range(SHUFFLES)] for name in names}
    return dict(sorted(rises.items(), key=lambda item: -sum(item[1])))
