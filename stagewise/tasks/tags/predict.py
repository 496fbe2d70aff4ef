"""A trained tagger's tags for new documents, as JSON Lines or a DataFrame."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, starmap, tee
from typing import Any

import msgspec
import numpy as np

from stagewise.core.console import UserError, counted, listed, refuse_flags, say, warn
from stagewise.core.files import refuse_overwrite
from stagewise.core.flags import parse_options
from stagewise.core.task import Request
from stagewise.io.json_records import write_lines
from stagewise.io.records import Record
from stagewise.io.text import CODE_PAGE, BadRecord, Rejects
from stagewise.tasks.tags.inference import tagged
from stagewise.tasks.tags.ingest.documents import data_files, id_and_text, read_records
from stagewise.tasks.tags.ingest.settings import NEEDED, Fields, resembles
from stagewise.tasks.tags.networks import Tagger
from stagewise.tasks.tags.shards import Tokenized
from stagewise.tasks.tags.spec import PredictFlags
from stagewise.tasks.tags.vocabulary import Vocabulary

TAKEN = "a text, a list of texts or of records, or a DataFrame"


def predict(
    model: Tagger, vocabulary: Vocabulary, thresholds: Sequence[float], request: Request
) -> None:
    request.accept("documents", *PredictFlags.model_fields)
    flags = PredictFlags(**request.options)
    files = [path for source in request.inputs for path in data_files(source)]
    refuse_overwrite(files, request.out)
    given = flags.model_dump(include={"backslashes"}, exclude_unset=True)
    reader = TextReader({**vocabulary.fields, "key": flags.key, **given})
    # Training's encoding is for a file that is not Unicode, which shows by itself.
    code_page = reader.trained.encoding or CODE_PAGE
    dialect = replace(reader.either.dialect, encoding=flags.encoding, code_page=code_page)
    texts = (
        it for path in files for it in read_records(path, reader.either, reader, Rejects(), dialect)
    )
    least, total = thresholds if flags.threshold is None else flags.threshold, count()
    results = zip(_tagged(model, vocabulary, least, texts), total, strict=False)
    lines = (msgspec.json.encode(result) for result, _ in results)
    if request.out:
        write_lines(request.out, lines)
    else:
        sys.stdout.buffer.writelines(line + b"\n" for line in lines)
    say(f"predict: {counted(next(total), 'document')}{f' → {request.out}' if request.out else ''}")


def answer(
    model: Tagger,
    vocabulary: Vocabulary,
    thresholds: Sequence[float],
    data: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """Tag a text, several, or records. Return a DataFrame with a row for each."""
    import pandas as pd  # which the command can do without

    refuse_flags(options.keys() - {"threshold"}, "texts in memory")
    threshold = parse_options(PredictFlags, options).threshold
    if len(data) != 1 or not isinstance(given := data[0], Iterable) or isinstance(given, bytes):
        raise UserError(f"a tagger takes one argument: {TAKEN}")
    index = given.index if isinstance(given, pd.Series | pd.DataFrame) else None
    if isinstance(given, pd.DataFrame):
        given = given.astype(object).where(given.notna(), None).to_dict("records")
    elif isinstance(given, dict) and all(pd.api.types.is_list_like(it) for it in given.values()):
        raise UserError(f"a mapping of columns must be made a DataFrame; give {TAKEN}")
    reader = TextReader(vocabulary.fields)

    def read(place: int, item: Any) -> tuple[str, str]:
        if not isinstance(item, str | dict) and pd.isna(item) is not True:
            raise UserError(f"document {place:,}: is a {type(item).__name__}; give {TAKEN}")
        record = item if isinstance(item, dict) else {"text": item if isinstance(item, str) else ""}
        try:
            return reader(record)
        except BadRecord as error:
            raise UserError(f"document {place:,}: {error}") from None

    texts = starmap(read, enumerate([given] if isinstance(given, str | dict) else given))
    results = _tagged(model, vocabulary, thresholds if threshold is None else threshold, texts)
    return pd.DataFrame(list(results), index, ["id", "tags", "scores"])


def _tagged(
    model: Tagger,
    vocabulary: Vocabulary,
    thresholds: Sequence[float] | float,
    texts: Iterable[tuple[str, str]],
) -> Iterator[dict[str, Any]]:
    named, to_score = tee(texts)
    batches = tagged(model, vocabulary, (Tokenized(vocabulary.tokenizer(it)) for _, it in to_score))
    rows = (row for _, scores, _ in batches for row in scores.cpu().numpy())
    least, empty = np.array(thresholds, np.float32), 0
    for (name, text), row in zip(named, rows, strict=True):
        chosen = np.flatnonzero((row >= least) & bool(text))
        chosen = chosen[np.argsort(-row[chosen], kind="stable")]
        tags, empty = [vocabulary.labels[label] for label in chosen], empty + (not text)
        yield {"id": name, "tags": tags, "scores": [round(float(it), 4) for it in row[chosen]]}
    if empty:
        warn(f"{counted(empty, 'document')} without text got no tags")


class TextReader:
    """Gives a record's id and text, from the fields that training read or, failing one, `text`."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.needed = stored.get(NEEDED, ())
        fields = {key: value for key, value in stored.items() if key != NEEDED}
        self.trained = Fields.model_validate(fields | {"id": fields["id"] or "id"})
        names = list(dict.fromkeys([*self.trained.text, "text"]))
        self.either = self.trained.model_copy(update={"text": names})

    def __call__(self, record: Record) -> tuple[str, str]:
        if not (absent := [name for name in self.trained.text if name not in record]):
            return id_and_text(record, self.trained)
        others = [name for name in map(str, record) if name not in self.either.names]
        if not record.keys() & set(self.either.text):
            held = listed(map(str, record), 8)
            raise BadRecord(f"has none of {listed(self.either.text)}, only {held}")
        for name in absent if "text" not in record else ():
            for other in (other for other in others if resembles(name, other)):
                raise BadRecord(f"has no {name}, which the model reads, but has {other}")
            if name in self.needed:
                raise BadRecord(f"has no {name}, which the model reads; give it, even if empty")
        return id_and_text(record, self.either)
