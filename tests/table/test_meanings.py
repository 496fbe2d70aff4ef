"""No row, class or category of a table is lost or merged in silence."""

from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest

from stagewise.core.console import Question, UserError
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import open_source

ROWS = 300
NOISE = np.random.default_rng(0).normal(size=(3, ROWS)).round(3)
BASE = pd.DataFrame({"x": NOISE[0], "target": np.resize(["a", "b"], ROWS)})


@pytest.fixture
def read(tmp_path):
    """Gives the values of a frame's columns, as convert reads them from CSV."""

    def run(frame, **options):
        frame.to_csv(path := tmp_path / "a.csv", index=False)
        settings = Convert(source=str(path), **options)
        with open_source(settings) as table:
            columns = Columns(table, settings)
            used = [name for name, kind in columns.kinds.items() if kind != "ignored"]
            return pd.DataFrame({name: columns.values(name) for name in used})

    return run


def repeated(**counts):
    return np.repeat(list(counts), list(counts.values()))


def days(dates):
    return [(day - date(1970, 1, 1)).days for day in pd.DatetimeIndex(dates).date]


@pytest.mark.parametrize(
    ("cells", "sizes"),
    [
        (repeated(AA=100, Aa=150, aa=50), [150, 100, 50]),
        (repeated(AA=250, Aa=46, aa=4), [250, 46, 4]),
        (repeated(AA=294, Aa=6), [294, 6]),
        (repeated(AA=100, Aa=149, aa=50, aA=1), [150, 100, 50]),
        (repeated(mW=100, MW=120, kW=80), [120, 100, 80]),
        (repeated(basic=195, Basic=4, BASIC=1, pro=100), [200, 100]),
        (repeated(Male=100, male=60, Female=70, FEMALE=70), [160, 140]),
        (repeated(Yes=100, yes=100, No=100), [200, 100]),
    ],
)
def test_case_parts_the_values_of_an_input_unless_it_is_a_slip_or_a_habit(read, cells, sizes):
    assert read(BASE.assign(kind=cells)).kind.value_counts().tolist() == sizes


def test_genotypes_reach_the_model_apart_and_a_merged_spelling_is_named(converted, capsys):
    genotype = repeated(AA=100, Aa=149, aa=50, aA=1)
    done = converted(BASE.assign(genotype=genotype))
    assert done.columns["genotype"]["categories"] == ["Aa", "AA", "aa"]
    expected = pd.Series(genotype[done.splits == "train"]).map({"Aa": 1, "aA": 1, "AA": 2, "aa": 3})
    assert done.rows["train"][:, -3].tolist() == expected.tolist()
    assert "3 values; 'aA' is 'Aa'" in capsys.readouterr().err


def test_classes_that_differ_only_in_case_are_asked_about(converted):
    frame = BASE.assign(target=repeated(CO=195, Co=5, Ni=100))
    with pytest.raises(Question, match=r"(?s)'CO' in 195 rows, 'Co' in 5.*convert\.match_case"):
        converted(frame)
    for match, classes in ((True, {"CO", "Co", "Ni"}), (False, {"CO", "Ni"})):
        assert {
            *converted(frame, match_case={"target": match}).manifest["target"]["classes"]
        } == classes


def test_classes_that_were_typed_carelessly_need_no_answer(converted):
    for cells in (repeated(Spam=80, spam=70, Ham=90, HAM=60), repeated(cat=148, Cat=2, dog=150)):
        assert converted(BASE.assign(target=cells)).manifest["target"]["shares"] == [0.5, 0.5]


def test_of_two_classes_in_one_word_either_can_be_the_positive(converted):
    target = converted(BASE.assign(target=repeated(A=200, a=100)), positive="A").manifest["target"]
    assert target["classes"][target["positive"]] == "A"


@pytest.mark.parametrize(
    "classes", [["EU", "NA", "AS"], ["Cl", "Na", "K"], ["Mild", "None", "Severe"]]
)
def test_a_class_that_looks_like_a_gap_is_kept_among_its_kind(converted, classes):
    done = converted(BASE.assign(target=np.resize(classes, ROWS)))
    assert (len(done.splits), done.manifest["target"]["classes"]) == (ROWS, sorted(classes))


def test_a_target_of_na_is_missing_where_the_file_shows_it_and_else_asked_about(read):
    frame = BASE.assign(target=np.resize(["yes", "no", "NA"], ROWS))
    with pytest.raises(Question, match=r"(?s)'NA' in 100 rows.*not_missing: .*convert\.missing"):
        read(frame)
    assert len(read(frame, not_missing=["NA"])) == 300
    assert len(read(frame, missing=["NA"])) == 200
    assert len(read(frame.assign(x=np.resize(["1.5", "NA", "2", "7"], ROWS)))) == 200  # as R writes
    assert len(read(BASE.assign(target=np.resize(["0", "1", "NA"], ROWS)))) == 200


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["EMEA", "APAC", "NA"], ["emea", "apac", "na"]),
        (["good", "N/A", ""], ["good", "n/a", ""]),
        (["male", "female", "NA"], ["male", "female", ""]),
        (["TRUE", "FALSE", "NA"], ["true", "false", ""]),
    ],
)
def test_na_as_an_input_is_not_merged_with_other_gaps(read, cells, values):
    assert read(BASE.assign(kind=np.resize(cells, ROWS))).kind[:3].tolist() == values


SHOPS = pd.DataFrame(
    {
        "shop": np.resize(["Aldi", "Spar", "Lidl"], ROWS),
        "x": NOISE[0],
        "target": (50 + 9 * NOISE[1]).round(2),
    }
)


@pytest.mark.parametrize("name", ["Total Wine", "Total", "Mean Bean", "Average Joe's", "Sum"])
def test_a_shop_may_be_called_total(read, name):
    frame = SHOPS.assign(shop=SHOPS.shop.mask(SHOPS.index == ROWS - 2, name))
    assert read(frame).target.tolist() == SHOPS.target.tolist()


def summary(name, rows=SHOPS, how="sum"):
    return rows[["x", "target"]].agg([how]).round(2).assign(shop=name)[SHOPS.columns]


@pytest.mark.parametrize(
    "parts",
    [
        [SHOPS, summary("Total")],
        [SHOPS, summary("合計")],
        [summary("All shops"), SHOPS],
        [SHOPS, summary("Total of 2024"), summary("Average", how="mean")],
        [SHOPS, summary("Grand total", pd.concat([SHOPS, SHOPS]))],
        [
            *(SHOPS[:100], summary("North total", SHOPS[:100])),
            *(SHOPS[100:], summary("South total", SHOPS[100:]), summary("Total")),
        ],
    ],
)
def test_rows_that_sum_up_others_are_left_out(read, capsys, parts):
    assert read(pd.concat(parts)).target.tolist() == SHOPS.target.tolist()
    assert "sums up other rows" in capsys.readouterr().err


def test_a_second_header_of_text_is_no_class(read):
    answers = pd.DataFrame({"q1": np.resize([*"abc"], ROWS), "target": BASE.target})
    questions = pd.DataFrame({"q1": ["Which plan?"], "target": ["Will you renew?"]})
    with pytest.raises(Question, match=r"line 2: target is 'Will you renew\?'.* of the header"):
        read(pd.concat([questions, answers]))
    assert len(read(pd.concat([questions, answers]), types={"target": "category"})) == ROWS + 1
    assert len(read(pd.concat([questions.assign(q1="a"), answers]))) == ROWS + 1


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%b %d, %y"])
@pytest.mark.parametrize(
    ("first", "last"), [(1945, 2005), (1931, 1988), (1985, 2045), (2001, 2030)]
)
def test_two_digit_years_are_one_stretch_of_time(read, form, first, last):
    born = pd.date_range(f"{first}-01-01", f"{last}-12-31", ROWS).normalize()
    assert read(BASE.assign(born=born.strftime(form))).born.tolist() == days(born)


def test_years_that_fit_either_century_are_asked_about(read):
    born = pd.date_range("1930-01-01", "1965-12-31", ROWS).normalize()
    frame = BASE.assign(born=born.strftime("%m/%d/%y"))
    with pytest.raises(Question, match=r'1930 to 2029:  convert\.first_year: \{"born": 1930\}'):
        read(frame)
    assert read(frame, first_year={"born": 1930}).born.tolist() == days(born)


def test_a_short_year_that_comes_first_is_not_taken_for_the_day(read):
    frame = BASE.assign(day=pd.date_range("2021-03-15", periods=ROWS).strftime("%y-%m-%d"))
    with pytest.raises(Question, match=r"'21-03-15', .* its year comes first"):
        read(frame)


def test_a_percentage_that_lost_its_sign_is_not_taken_for_a_hundred_times_as_much(read):
    shares = [f"{n % 50}%" for n in range(ROWS - 1)]
    assert read(BASE.assign(share=[*shares, "0.2"])).share.max() == 0.49
    with pytest.raises(UserError, match="line 301: share is '20', where others have the sign %"):
        read(BASE.assign(share=[*shares, "20"]))


MOMENT = datetime(2022, 12, 10, 21, 15, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("number", "moment"),
    [
        *((1670706912 * 10**digits, MOMENT) for digits in (0, 3, 6, 9)),
        (20221210211512, MOMENT),
        (44905.885555555556, MOMENT),
        (20221210, datetime(2022, 12, 10, tzinfo=UTC)),
        (202212, datetime(2022, 12, 1, tzinfo=UTC)),
        (2022, datetime(2022, 1, 1, tzinfo=UTC)),
        (-315619200, datetime(1960, 1, 1, tzinfo=UTC)),
    ],
)
def test_numbers_can_be_declared_dates(read, number, moment):
    frame = BASE.assign(when=np.resize([str(number), ""], ROWS))
    first, second = read(frame, types={"when": "date"}).when[:2]
    assert first * 86_400 == pytest.approx(moment.timestamp(), abs=0.01)
    assert np.isnan(second)


def test_a_number_that_is_no_day_is_named(read):
    frame = BASE.assign(when=[20221210] * (ROWS - 1) + [20221345])
    with pytest.raises(UserError, match="line 301: when is '20221345', which is no date"):
        read(frame, types={"when": "date"})


def test_class_codes_are_asked_about(converted):
    rng = np.random.default_rng(0)
    codes, centres = rng.integers(0, 26, 600), rng.normal(0, 2, (26, 3))
    frame = pd.DataFrame(centres[codes] + rng.normal(size=(600, 3)), columns=[*"abc"])
    with pytest.raises(Question, match=r'codes of classes:  convert\.types: \{"target": category'):
        converted(frame.assign(target=codes))
    for kind, key in (("category", "classes"), ("number", "mean")):
        assert (
            key in converted(frame.assign(target=codes), types={"target": kind}).manifest["target"]
        )
    padded = frame.assign(target=[f"{code:03}" for code in codes])
    assert len(converted(padded).manifest["target"]["classes"]) == 26


@pytest.mark.parametrize("seed", range(3))
def test_counts_ratings_and_prices_are_regressed_without_a_question(read, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=1500), "item": rng.integers(0, 40, 1500)})
    for target in (
        rng.poisson(np.exp(2 + frame.x / 2)),
        (85 + 5 * frame.x + rng.normal(0, 3, 1500)).round(),
        (5 * frame.x**2).round(),
        rng.integers(0, 50, 1500),
        rng.lognormal(6, 1.5, 40).round()[frame.item],
        (10 * rng.integers(1, 90, 40) + 9)[frame.item],
    ):
        named = frame.assign(item="no. " + frame.item.astype(str), target=target)
        assert read(named).target.dtype == float
