"""One row always gets one prediction, in the command and in the Python call."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch

from stagewise.core.console import Question, UserError
from stagewise.core.task import Request
from stagewise.tasks.table.predict import predict_files, predict_frame

ROWS = 200
DAYS = pd.date_range("1950-01-01", "2005-12-31", ROWS).normalize()
TRAIN = pd.DataFrame(
    {
        "day": DAYS.strftime("%m.%d.%y"),
        "size": np.linspace(0.5, 3000, ROWS).round(1),
        "share": [f"{n % 40}%" for n in range(ROWS)],
        "price": [f"${n}" for n in range(ROWS)],
        "took": [f"0:{n % 60:02}:00" for n in range(ROWS)],
        "genotype": np.resize(["AA", "Aa", "aa"], ROWS),
        "region": np.resize(["EU", "NA", "AS", "EU"], ROWS),
        "plan": np.resize(["basic", "pro"], ROWS),
        "target": np.random.default_rng(0).random(ROWS),
    }
)
USUAL = TRAIN.drop(columns="target").iloc[100].astype(str).to_dict()
WRITINGS = {
    "day": [
        *("01.12.21", "01.25.21", "25.01.21", "01/12/2021", "13/01/2021 4:00 PM", "03.04.65", ""),
        *("Jan 5, 65", "2021-01-12T03:00+05:00", "2021-01-12 03:00", "9999-12-31", "NA"),
        "2021-01-12 03:00:00.123456789",
    ],
    "size": ["1.234", "1,234", "2,5", "2.5", "1.234,5", "1,234.5", "1 234", "(7)", "+1e3", "-", ""],
    "share": ["12%", "0.12", "12.5 %", "1.25%", "none"],
    "price": ["$5", "5", "$1,234.5", "-$5"],
    "took": ["0:30:00", "2 days", "P0DT1H0M0S", "0", "0 days 00:00:01.500000"],
    "genotype": ["AA", "Aa", "aa", "aA", " aa "],
    "region": ["NA", "na", "eu", "", "N/A"],
    "plan": ["basic", "BASIC", "Pro.", "?"],
}


class Predictor:
    """A linear model of a converted table, whose answer changes with every input."""

    def __init__(self, facts, folder):
        self.facts, self.folder = facts, folder
        torch.manual_seed(0)
        self.model = torch.nn.Linear(facts["numbers"] + len(facts["categories"]), 1)
        self.model.requires_grad_(False)

    def file(self, rows, separator=",", **flags):
        source, out = self.folder / "new.csv", self.folder / "out.csv"
        pd.DataFrame(rows).to_csv(source, index=False, sep=separator)
        predict_files(self.model, self.facts, Request([source], out, None, flags))
        with out.open(newline="") as stream:
            return [float(row["prediction"]) for row in csv.DictReader(stream)]

    def frame(self, rows, **flags):
        answered = predict_frame(self.model, self.facts, [pd.DataFrame(rows)], flags)
        return answered.prediction.tolist()


@pytest.fixture
def trained_on(converted, tmp_path):
    return lambda source, **settings: Predictor(converted(source, **settings).manifest, tmp_path)


def rows(name, *cells):
    return [USUAL | {name: cell} for cell in cells]


def same(values):
    return pytest.approx(values, abs=1e-6)


@pytest.mark.parametrize("way", ["file", "frame"])
def test_each_row_alone_gets_what_it_gets_in_company(trained_on, way):
    rng, ask = np.random.default_rng(0), getattr(trained_on(TRAIN), way)
    drawn = [{name: str(rng.choice(cells)) for name, cells in WRITINGS.items()} for _ in range(40)]
    alone, answered = np.array([ask([row])[0] for row in drawn]), 0
    assert ask(drawn, dates="month_first", decimal="point") == same(alone)
    for _ in range(25):
        chosen = rng.choice(len(drawn), 3)
        try:
            assert ask([drawn[place] for place in chosen]) == same(alone[chosen])
            answered += 1
        except Question as question:  # one cell is in doubt, and another has the other style
            assert "is not written as in training" in str(question)  # noqa: PT017
    assert answered >= 10


def test_a_date_is_read_in_the_trained_order_and_century(trained_on):
    ask = trained_on(TRAIN).file
    expected = ask(rows("day", "2021-01-12", "2021-01-25", "1965-03-04"))
    assert ask(rows("day", "01.12.2021")) == same(expected[:1])
    assert ask(rows("day", "01.12.2021", "01.25.2021", "03.04.65")) == same(expected)
    assert ask(rows("day", "25.01.2021")) == same(expected[1:2])


def test_a_file_in_the_other_style_stops_until_a_flag_says_so(trained_on):
    ask = trained_on(TRAIN).file
    for name, written, meant, flag in (
        ("day", ["12.01.2021", "25.01.2021"], ["2021-01-12", "2021-01-25"], {"dates": "day_first"}),
        ("size", ["1,234", "2,5"], ["1.234", "2.5"], {"decimal": "comma"}),
    ):
        with pytest.raises(Question, match=rf"(?s)line 2: {name} is .*--{min(flag)}"):
            ask(rows(name, *written))
        assert ask(rows(name, *written), **flag) == same(ask(rows(name, *meant)))
    with pytest.raises(Question, match="--decimal comma"):
        ask(rows("size", "1,234"), ";")


def test_a_date_in_doubt_stops_if_training_showed_no_order(trained_on):
    ask = trained_on(TRAIN.assign(day=DAYS)).file
    for company in ([], ["25/01/2021"], ["01/25/2021"]):
        with pytest.raises(Question, match="'01/12/2021', which can be read in two ways"):
            ask(rows("day", "01/12/2021", *company))


def test_thousands_are_read_as_in_training_but_a_real_number_stays_itself(trained_on):
    sizes = [f"{size:,.1f}".translate(str.maketrans(",.", ".,")) for size in TRAIN["size"]]
    model = trained_on(TRAIN.assign(size=sizes))
    large, small = model.file(rows("size", "1234", "1,2340"))
    for ask in (model.file, model.frame):
        assert ask(rows("size", "1.234")) == same([large])
    assert model.file(rows("size", "€ 1.234")) == same([large])
    assert model.frame(rows("size", 1.234)) == same([small])
    assert model.frame(rows("size", 1.234, "1234")) == same([small, large])


@pytest.mark.parametrize(
    ("name", "cell"),
    [("took", "90"), ("size", "0:30:00"), ("share", "12"), ("size", "12%"), ("price", "€5")],
)
def test_a_cell_in_another_unit_stops_alone_and_in_company(trained_on, name, cell):
    model = trained_on(TRAIN)
    for company in ([], [USUAL]):
        with pytest.raises(UserError, match=f"{name} is '{cell}', .*write it as they"):
            model.file(company + rows(name, cell))


def test_dates_that_were_numbers_may_come_as_text_but_not_in_another_unit(trained_on):
    stamps = 1670706912_000 + 86_400_000 * np.arange(ROWS)
    model = trained_on(TRAIN.assign(day=stamps), types={"day": "date"})
    number, text = model.file(rows("day", "1670706912000", "2022-12-10 21:15:12"))
    assert number == same(text)
    with pytest.raises(UserError, match="its dates were Unix milliseconds"):
        model.file(rows("day", "1670706912"))


def test_a_recoded_column_stops_but_one_new_category_among_known_ones_does_not(trained_on, capsys):
    ask = trained_on(TRAIN).file
    for recoded in (["Basic plan", "Pro plan", ""], ["gold"], ["B", "B", "pro"]):
        with pytest.raises(Question, match=r"(?s)write them as .*'basic'.*--allow-unseen"):
            ask(rows("plan", *recoded))
    *_, gold = ask(rows("plan", "basic", "pro", "gold"))
    assert "not seen in training: 1 in plan" in capsys.readouterr().err
    assert ask(rows("plan", "gold"), allow_unseen=True) == same([gold])
    assert "seen" not in capsys.readouterr().err


def test_a_column_that_often_has_new_values_may_have_one_in_a_single_row(trained_on):
    towns = [f"town {n if n < 40 else n % 30}" for n in range(ROWS)]
    ask = trained_on(TRAIN.assign(plan=towns)).file
    assert len(ask(rows("plan", "village 1"))) == 1
    with pytest.raises(Question, match="--allow-unseen"):
        ask(rows("plan", *(f"village {n}" for n in range(9))))


def test_case_counts_only_where_it_did_in_training(trained_on):
    ask = trained_on(TRAIN).file
    assert len(set(ask(rows("genotype", "AA", "Aa", "aa")))) == 3
    assert ask(rows("plan", "PRO")) == same(ask(rows("plan", "pro")))


def test_a_duration_as_a_category_is_the_same_beside_a_finer_one(trained_on):
    spans = pd.to_timedelta(np.resize([24, 36], ROWS), "h")
    model = trained_on(TRAIN.assign(took=spans))
    assert model.frame(rows("took", spans[0])) == same(model.frame(rows("took", *spans[:2]))[:1])
