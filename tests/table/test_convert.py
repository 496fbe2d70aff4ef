import gzip

import numpy as np
import pandas as pd
import pytest

from stagewise.core.console import UserError
from stagewise.tasks.table import rows
from stagewise.tasks.table.ingest import readers
from stagewise.tasks.table.simulate import Simulate, customers

PEOPLE = customers(Simulate(rows=200)).replace({"family": "famille à trois"})


def sheets(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="About")
        PEOPLE.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)


def untidy(path):
    frame = PEOPLE.assign(plan=" " + PEOPLE.plan.str.upper()).rename(columns={"target": " Target"})
    header, *lines = frame.to_csv(index=False, na_rep="N/A").splitlines()
    total = ",Total of all,,,1,2,3"
    lines = [
        "Customers, 2024",
        "",
        header,
        *lines[:9],
        ",,,,,,",
        "",
        *lines[9:],
        total,
        "Us,,,,,,",
        "2024",
    ]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")


SAVED = {
    "german.csv": lambda path: PEOPLE.to_csv(
        path, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="cp1252", index=False
    ),
    "unicode.txt": lambda path: PEOPLE.to_csv(
        path, sep="\t", date_format="%m/%d/%Y", encoding="utf-16"
    ),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress(PEOPLE.to_csv().encode())),
    "a.parquet": lambda path: PEOPLE.astype({"plan": "category"}).to_parquet(path),
    "a.jsonl": lambda path: PEOPLE.to_json(path, orient="records", lines=True, date_format="iso"),
    "a.xlsx": sheets,
    "untidy.csv": untidy,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_same_rows_however_it_was_saved(tmp_path, converted, monkeypatch, name):
    expected = converted(PEOPLE).rows
    SAVED[name](tmp_path / name)
    monkeypatch.setattr(readers, "CHUNK_CELLS", 300)
    monkeypatch.setattr(readers, "FEWEST_ROWS", 1)
    monkeypatch.setattr(rows, "RESIDENT_BYTES", 0)
    for split, stored in converted(name).rows.items():
        assert np.array_equal(stored, expected[split])


def test_each_columns_type_is_printed_and_can_be_overridden(converted, capsys):
    count = np.arange(200)
    frame = PEOPLE.assign(
        zip=[f"0{1000 + n % 7}" for n in count],
        shop_id=count % 9,
        year=count + 1800,
        rooms=np.resize(["1", "2", "3+"], 200),
        remark=[f"said {n}" for n in count],
        country="here",
        ticket=[f"PC {n}" if n % 4 == 0 else str(7 * n) for n in count],
        price_index=count * 17 % 151,
        blank="",
    )

    def types(**settings):
        converted(frame, **settings)
        return dict(line.split()[:2] for line in capsys.readouterr().err.splitlines()[:-2])

    expected = {
        **dict.fromkeys(["id", "remark", "country", "blank", "ticket"], "ignored"),
        **dict.fromkeys(["age", "bill", "calls", "year", "price_index"], "number"),
        **dict.fromkeys(["plan", "zip", "shop_id", "rooms", "target"], "category"),
        "joined": "date",
    }
    assert types() == expected
    changed = {"calls": "category", "id": "number", "age": "ignored"}
    assert types(types=changed) == expected | changed


def lines(*cells, separator=","):
    body = (f"{cells[n % len(cells)]}{separator}{'ab'[n // 4 % 2]}" for n in range(40))
    return "\n".join([f"x{separator}target", *body])


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        (
            lines('"1,234"', "999"),
            "line 2: x is '1,234', which can be read in two",
            {"decimal": "point"},
        ),
        (
            lines("999", "1.234", separator=";"),
            r"line 3: .*\n.*\n  if it is 1234:  convert.decimal: comma",
            {"decimal": "comma"},
        ),
        (
            lines("01/02/2024", "03/04/2024"),
            r"\n.*convert.dates: day_first",
            {"dates": "day_first"},
        ),
        (
            lines(*np.arange(30) / 7, "<0.1"),
            "line 32: x is '<0.1', which is no",
            {"missing": ["<0.1"]},
        ),
        (lines("1.5", '"2,5"'), "which is no number like the others", {"types": {"x": "category"}}),
        (
            lines(1, 2).replace("target", "y"),
            r"no column 'target' .*; it has x, y",
            {"target": "Y"},
        ),
        (lines(1, 2, "3,4"), "line 4: has 3 cells under 2 columns", None),
        (lines(1, 2, '"3'), "a quotation mark is not closed", None),
        (lines(1, 2).replace("x", "target"), "two columns named 'target'", None),
        (lines(1, 2).replace("b", "a"), "nothing to learn", None),
        (lines(1), "no column is left", None),
        ("x,target\n1,a\n2,b\n", "of 2 rows, split at random, valid gets none", None),
        ("x,target\n", "has no rows", None),
    ],
)
def test_what_is_ambiguous_or_broken_is_named_with_its_remedy(converted, text, message, remedy):
    with pytest.raises(UserError, match=rf"a\.csv.*{message}"):
        converted(text)
    if remedy:
        assert "x" in converted(text, **remedy).columns


def test_a_listed_mark_is_missing_however_it_is_written(converted):
    assert converted(PEOPLE.fillna(-999.0), missing=[-999]).columns == converted(PEOPLE).columns


def test_a_split_by_time_counts_rows_and_sorts_classes_as_numbers(converted):
    frame = PEOPLE.assign(
        day=np.minimum(np.arange(200), 100) // 50 * 50, target=np.arange(200) % 12
    )
    frame.loc[100:, "day"] = np.arange(100, 200)
    done = converted(frame, time="day")
    assert [len(rows) for rows in done.rows.values()] == [140, 30, 30]
    assert done.manifest["target"]["classes"] == list(map(str, range(12)))


def test_the_split_is_stratified_and_appended_rows_move_few_across(converted):
    many = customers(Simulate(rows=2200))
    many.loc[:39, "target"] = "rare"
    before, after = converted(many[:2000]).splits, converted(many).splits
    shares = pd.crosstab(many.target[:2000], before, normalize="index")
    assert np.allclose(shares[["train", "valid", "test"]], [0.7, 0.15, 0.15], atol=0.002)
    assert (before != after[:2000]).mean() < 0.02
    assert (before != converted(many[:2000], seed=1).splits).mean() > 0.3


def test_a_group_or_a_time_is_in_one_split_and_one_unit(converted):
    for key, column in (("group", "age"), ("time", "joined")):
        done = converted(PEOPLE, **{key: column})
        assert (pd.Series(done.splits).groupby(PEOPLE[column]).nunique() == 1).all()
        tested = PEOPLE[column][done.splits == "test"].to_numpy()
        assert (pd.Series(done.rows["test"][:, -1]).groupby(tested).nunique() == 1).all()
        assert (column in done.columns) == (key == "time")
    spans = PEOPLE.joined.groupby(done.splits).agg(["min", "max"]).loc[["train", "valid", "test"]]
    assert pd.Index(spans.to_numpy().ravel()).is_monotonic_increasing


def test_a_column_can_name_the_split(converted):
    named = PEOPLE.assign(part=np.resize(["Train", "train", "TEST"], 200))
    splits = converted(named, split="part").splits
    assert ((splits == "test") == (named.part == "TEST")).all()
    assert (splits == "valid").sum() == pytest.approx(0.15 * 134, abs=1)
    with pytest.raises(UserError, match=r"line 2: plan is .* needs train, valid or test"):
        converted(PEOPLE, split="plan")


def test_scales_and_vocabularies_come_from_train_alone(converted):
    first = converted(PEOPLE)
    held_out, changed = first.splits != "train", PEOPLE.copy()
    changed.loc[held_out, ["age", "plan", "calls"]] = 500, "new", np.nan
    second = converted(changed)
    assert second.columns == first.columns
    assert np.array_equal(second.rows["train"], first.rows["train"])
    assert first.columns["age"]["centre"] == pytest.approx(PEOPLE.age[~held_out].mean(), abs=0.1)
    assert not second.rows["test"][:, -4:-2].any()  # calls at its centre, and the plan unseen


def test_undersampling_balances_train_and_leaves_the_rest(converted):
    skewed = PEOPLE.assign(target=np.where(np.arange(200) < 40, "yes", "None"))
    whole, balanced = converted(skewed), converted(skewed, balance=1.5)
    assert balanced.manifest["target"]["classes"] == ["None", "yes"]
    assert np.bincount(balanced.rows["train"][:, -2].astype(int)).tolist() == [42, 28]
    assert all(np.array_equal(whole.rows[it], balanced.rows[it]) for it in ("valid", "test"))
    with pytest.raises(UserError, match="balance needs classes"):
        converted(PEOPLE, target="bill", balance=1)
