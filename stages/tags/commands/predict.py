"""A trained tagger's tags for new documents, as JSON Lines."""

import sys
from collections.abc import Iterator, Sequence
from itertools import tee
from pathlib import Path

import msgspec
import numpy as np

from stages.console import counted, listed, say, warn
from stages.engine.task import Request
from stages.formats.files.atomic import spare
from stages.formats.json.records import write_lines
from stages.formats.text.broken import BadRecord, Rejects
from stages.tags.dataset.shards import Tokenized
from stages.tags.dataset.vocabulary import Vocabulary
from stages.tags.ingest.documents import id_and_text
from stages.tags.ingest.fields import Fields, Record
from stages.tags.ingest.records import data_files, read_records
from stages.tags.model.batches import tagged
from stages.tags.model.taggers import Tagger
from stages.tags.project import PredictFlags


def predict(
    model: Tagger, vocabulary: Vocabulary, thresholds: Sequence[float], request: Request
) -> None:
    request.accept("documents", *PredictFlags.model_fields)
    flags = PredictFlags(**request.options)
    least = np.array(thresholds if flags.threshold is None else flags.threshold, np.float32)
    given = flags.model_dump(include={"backslashes"}, exclude_unset=True)
    fields = Fields(**{**vocabulary.fields, "key": flags.key, **given})
    files = [path for source in request.inputs for path in data_files(source)]
    spare(files, request.out)
    named, to_score = tee(_texts(files, fields))
    batches = tagged(model, vocabulary, (Tokenized(vocabulary.tokenizer(it)) for _, it in to_score))
    rows = (row for _, scores, _ in batches for row in scores.cpu().numpy())
    total = empty = 0

    def lines() -> Iterator[bytes]:
        nonlocal total, empty
        for (name, text), row in zip(named, rows, strict=True):
            chosen = np.flatnonzero((row >= least) & bool(text))
            chosen = chosen[np.argsort(-row[chosen], kind="stable")]
            tags = [vocabulary.labels[label] for label in chosen]
            total, empty = total + 1, empty + (not text)
            yield msgspec.json.encode(
                {"id": name, "tags": tags, "scores": [round(float(s), 4) for s in row[chosen]]}
            )

    if request.out:
        write_lines(request.out, lines())
    else:
        sys.stdout.buffer.writelines(line + b"\n" for line in lines())
    if empty:
        warn(f"{counted(empty, 'document')} without text got no tags")
    say(f"predict: {counted(total, 'document')}{f' → {request.out}' if request.out else ''}")


def _texts(files: Sequence[Path], trained: Fields) -> Iterator[tuple[str, str]]:
    """Yield ids and texts from the fields that training read, or failing one, from `text` too."""
    either = trained.model_copy(update={"text": list(dict.fromkeys([*trained.text, "text"]))})

    def read(record: Record) -> tuple[str, str]:
        if not record.keys() & set(either.text):
            raise BadRecord(f"has none of {listed(either.text)}, only {listed(record, 8)}")
        return id_and_text(record, trained if record.keys() >= set(trained.text) else either)

    for path in files:
        yield from read_records(path, either, read, Rejects())
