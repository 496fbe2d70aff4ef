"""`stagewise convert` on 1 GB of PubMed records, against msgspec doing the same work.

Both check that each record is JSON, and copy its bytes without building its values. The reference
knows the layout beforehand, and has the whole file in memory.
"""

import gzip
import json
import os
import sys
from itertools import cycle, islice
from pathlib import Path

from benchmarks.measuring import ROUNDS, measure, middle, scratch

GIGABYTE = 10**9
MSGSPEC = """
import msgspec, sys
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb", buffering=2**20) as out:
    for record in msgspec.json.decode(source.read(), type=dict[str, list[msgspec.Raw]])["articles"]:
        out.write(record)
        out.write(b"\\n")
"""
COPY = "import shutil, sys; shutil.copyfile(*sys.argv[1:])"
COMMANDS = {
    "msgspec": ["-c", MSGSPEC],
    "stagewise": ["-m", "stagewise", "convert"],
    "copying": ["-c", COPY],
}


def write_articles(path: Path, sample: Path, between: str) -> None:
    with gzip.open(sample) as lines:
        records = [
            json.dumps(json.loads(line), ensure_ascii=False, separators=(",", ":"))
            for line in lines
        ]
    count = GIGABYTE * len(records) // sum(map(len, records))
    with path.open("w", encoding="utf-8") as stream:
        stream.write('{"articles":[' + between.removeprefix(","))
        stream.writelines(record + between for record in islice(cycle(records), count))
        stream.write(records[0] + "]}")


def compare(label: str, folder: Path, discard: bool) -> None:
    ratios = []
    for _ in range(ROUNDS):
        costs = {}
        for tool, command in COMMANDS.items():
            if discard:
                (folder / "a.jsonl").symlink_to(os.devnull)
            costs[tool] = measure([sys.executable, *command, "a.json", "a.jsonl"], folder)
            (folder / "a.jsonl").unlink()
        print(f"{label}:", "; ".join(f"{tool} {cost}" for tool, cost in costs.items()))
        ratios.append(costs["stagewise"].seconds / costs["msgspec"].seconds)
    print(f"{label}: {middle(ratios)} × msgspec's time", flush=True)


def main() -> None:
    if not (outside := os.environ.get("STAGEWISE_TEST_DATA")):
        print("skipped: it needs STAGEWISE_TEST_DATA")
        return
    sample = Path(outside, "mesh/cohen2006.jsonl.gz")
    with scratch() as folder:
        write_articles(folder / "a.json", sample, ",\n")
        compare("allMeSH's layout", folder, discard=False)
        compare("the same, with the output discarded", folder, discard=True)
        write_articles(folder / "a.json", sample, ",")
        compare("one line", folder, discard=False)


if __name__ == "__main__":
    main()
