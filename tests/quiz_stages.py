"""The stages of tests/quiz.py. They write the metric files from the documented format alone."""

import csv
import json
import random
import sys
from pathlib import Path

from ruamel.yaml import YAML


def convert(params):
    own = params["convert"]
    questions = int(Path(own["source"]).read_text())
    groups = [[questions + n, (n + 1) * (1 + own["rounding"])] for n in range(own["groups"])]
    Path("data").mkdir(exist_ok=True)
    Path("data/groups.json").write_text(json.dumps(groups))


def evaluate(params):
    train, name, rng = params["train"], params["evaluate"]["name"], random.Random(params["seed"])
    skill, groups = train["skill"] + train["luck"] * rng.gauss(), Path("data/groups.json")
    rows = []
    for unit, (asked, checksum) in enumerate(json.loads(groups.read_text())):
        right = sum(rng.random() < skill for _ in range(asked))
        rows.append([unit, asked, right, asked - right, checksum])
    asked, right, wrong = (sum(row[column] for row in rows) for column in (1, 2, 3))
    ratio = {"reducer": "ratio", "denominator": {"asked": 1}}
    schema = {
        "format": "stagewise.schema",
        "format_version": 1,
        "main": name,
        "fingerprint": groups.read_text(),
        "checksums": ["checksum"],
        "metrics": [
            {**ratio, "name": "errors", "numerator": {"wrong": 1}, "better": "lower"},
            {**ratio, "name": name, "numerator": {"right": 1}, "better": "higher"},
        ],
    }
    schema["metrics"][1] |= {"tolerance": params["evaluate"].get("tolerance", 0.02)}
    if guessed := params["evaluate"].get("guessed"):
        schema["metrics"].append({**schema["metrics"][1], "name": f"baseline.{name}"})
        schema["metrics"][2]["numerator"] = {"asked": guessed}
    Path("metrics").mkdir(exist_ok=True)
    with open("metrics/units.csv", "w", newline="") as stream:
        csv.writer(stream).writerows([["unit", "asked", "right", "wrong", "checksum"], *rows])
    Path("metrics/schema.json").write_text(json.dumps(schema))
    metrics = {name: right / asked, "errors": wrong / asked, "seconds": 1 / train["skill"]}
    metrics |= {"baseline": {name: guessed}} if guessed else {}
    Path("metrics/eval.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    globals()[sys.argv[1]](YAML(typ="safe").load(Path("params.yaml")))
