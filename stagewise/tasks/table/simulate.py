"""A synthetic table of customers, some of whom leave."""

import numpy as np
import pandas as pd
from pydantic import Field

from stagewise.core.params import Section

PLANS = {"basic": 0.8, "family": -0.6, "premium": -0.2}  # what each adds to the risk of leaving


class Simulate(Section):
    rows: int = Field(5000, ge=50, description="Synthetic rows to write.")
    seed: int = Field(0, ge=0, description="Seed of the table.")


def customers(settings: Simulate) -> pd.DataFrame:
    """Make up a table with an id, a date, numbers, a category, missing values and a target."""
    rng = np.random.default_rng(settings.seed)
    count = settings.rows
    age = rng.integers(18, 80, count)
    plan = pd.Series(rng.choice(list(PLANS), count))
    bill = rng.lognormal(3.5, 0.5, count)
    calls = rng.poisson(2, count)
    days = rng.integers(0, 2000, count)
    # Not linear: the young and the old leave, and a high bill matters only on the basic plan.
    risk = ((age - 48) / 14) ** 2 + (plan == "basic") * (bill - 35) / 8 + 0.8 * calls + days / 700
    leaves = risk + plan.map(PLANS) + rng.logistic(0, 0.5, count) > 5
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
