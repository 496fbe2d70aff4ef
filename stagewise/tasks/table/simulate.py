"""Write a synthetic table of made-up customers, some of whom leave."""

import numpy as np
import pandas as pd
from pydantic import Field

from stagewise.core import params

PLANS = {"basic": 0.8, "family": -0.6, "premium": -0.2}  # what each adds to the odds of leaving


class Simulate(params.Section):
    rows: int = Field(5000, ge=50, description="Synthetic rows to write.")
    seed: int = Field(0, ge=0, description="Seed of the table.")


def customers(settings: Simulate) -> pd.DataFrame:
    rng, count = np.random.default_rng(settings.seed), settings.rows
    age, plan = rng.integers(18, 80, count), pd.Series(rng.choice(list(PLANS), count))
    bill, calls = rng.lognormal(3.5, 0.5, count), rng.poisson(2, count)
    days = rng.integers(0, 2000, count)
    # Not linear: the young and the old leave, and a high bill matters only on the basic plan.
    odds = ((age - 48) / 14) ** 2 + (plan == "basic") * (bill - 35) / 8 + 0.8 * calls + days / 700
    leaves = odds + plan.map(PLANS) + rng.logistic(0, 0.5, count) > 5
    return pd.DataFrame(
        {
            "id": np.arange(count) + 1,
            "joined": np.datetime64("2020-01-01") + days,
            "age": age,
            "plan": plan,
            "bill": np.where(rng.random(count) < 0.05, np.nan, bill.round(2)),
            "calls": calls,
            "target": np.where(leaves, "leaves", "stays"),
        }
    )
