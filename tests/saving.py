"""A data frame in each format and layout that pandas writes."""

import csv
import json

from hypothesis import strategies as st

# With every character that means something to a format. A workbook keeps no outer spaces.
TEXTS = st.text("aZé語 ,;|\t\n\"'\\#[{", max_size=12).map(lambda text: f"k{text}k")
# Lines that each have a tab for every column are whole rows of TSV, whatever their quotation marks.
TEXTS = TEXTS.filter(lambda text: "\n" not in text or text.count("\t") < 2)


def _csv(**style):
    return lambda frame, path: frame.to_csv(path, **{"index": False, **style})


def _json(orient, **style):
    return lambda frame, path: frame.to_json(path, orient=orient, date_format="iso", **style)


def _lists(frame, path):
    columns = json.loads(frame.to_json(date_format="iso"))
    path.write_text(json.dumps({name: [*it.values()] for name, it in columns.items()}))


def _parts(suffix, write):
    def write_parts(frame, path):
        path.mkdir()
        (path / "_SUCCESS").touch()
        write(frame[:2], path / f"part-00000{suffix}")
        write(frame[2:][frame.columns[::-1]], path / f"part-00001{suffix}")

    return write_parts


LAYOUTS = {
    "plain.csv": _csv(),
    "indexed.csv.gz": _csv(index=True, quoting=csv.QUOTE_ALL),
    "tabs.tsv": _csv(sep="\t"),
    "headless.csv": _csv(header=False),
    "headless.xlsx": lambda frame, path: frame.to_excel(path, header=False, index=False),
    "headless.json": _json("values"),
    "row_names.csv": _csv(index=True, index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "row_names.tsv": _csv(index=True, index_label=False, sep="\t"),
    "row_names_and_spaces.csv": _csv(index=True, index_label=False, sep=" ", quoting=csv.QUOTE_ALL),
    "escaped.csv": _csv(escapechar="\\", doublequote=False),
    "escaped_and_quoted.csv": _csv(escapechar="\\", doublequote=False, quoting=csv.QUOTE_ALL),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "lines.jsonl": _json("records", lines=True),
    **{f"{it}.json": _json(it) for it in ("records", "columns", "index", "split", "table")},
    "indented.json": _json("columns", indent=2),
    "lists.json": _lists,
    "parts.parquet": _parts(".parquet", lambda frame, path: frame.to_parquet(path)),
    "parts": _parts(".csv", _csv()),
}


def saved(frame, folder, layout):
    LAYOUTS[layout](frame, folder / layout)
    return folder / layout


def options_for(layout, frame):
    """The parameters that say what such a file cannot."""
    if layout.startswith("headless"):
        return {"header": list(frame.columns)}
    return {"backslashes": True} if layout.startswith("escaped") else {}
