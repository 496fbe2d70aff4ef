"""A trained model's tags for new documents: from files to JSON Lines, or in memory."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import nn

from stagewise.core.console import UserError, counted, listed, refuse_flags, say, warn
from stagewise.core.files import refuse_overwrite
from stagewise.core.flags import parse_options
from stagewise.core.task import Request
from stagewise.io.json_records import write_lines
from stagewise.io.records import Record
from stagewise.io.text import CODE_PAGE, BadRecord, Rejects
from stagewise.tasks.tags.inference import ManyLabels, Objective, batches_for
from stagewise.tasks.tags.ingest.documents import data_files, id_and_text, read_records, resembles
from stagewise.tasks.tags.ingest.settings import NEEDED, Fields
from stagewise.tasks.tags.spec import PredictFlags
from stagewise.tasks.tags.tokens import Tokenized, Vocabulary

ACCEPTED = "a text, a list of texts or of records, or a DataFrame"

Text = tuple[str, str]  # a document's id and its text


@dataclass(frozen=True)
class Predictor:
    model: nn.Module
    vocabulary: Vocabulary
    objective: Objective

    def tag(self, texts: Iterable[Text], threshold: float | None) -> Iterator[dict[str, Any]]:
        """Yield each document's id, with its tags and their scores, the best first."""
        deciding = self.objective if threshold is None else ManyLabels([threshold])
        texts, to_score = tee(texts)
        without_text = 0
        for (name, text), (scores, is_named) in zip(
            texts, self._scores(to_score, deciding), strict=True
        ):
            if not text:
                without_text += 1
                yield {"id": name, "tags": [], "scores": []}
                continue
            labels = np.flatnonzero(is_named)
            labels = labels[np.argsort(-scores[labels], kind="stable")]
            yield {
                "id": name,
                "tags": [self.vocabulary.labels[label] for label in labels],
                "scores": [round(float(score), 4) for score in scores[labels]],
            }
        if without_text:
            warn(f"{counted(without_text, 'document')} without text got no tags")

    def _scores(
        self, texts: Iterable[Text], deciding: Objective
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.bool_]]]:
        documents = (Tokenized(self.vocabulary.tokenizer(text)) for _, text in texts)
        for tokens, counts, _ in batches_for(self.model, self.vocabulary, documents):
            scores = self.objective.scores(self.model(tokens, counts)).cpu()
            yield from zip(scores.numpy(), deciding.decide(scores).numpy(), strict=True)

    def from_files(self, request: Request) -> None:
        request.accept("documents", *PredictFlags.model_fields)
        flags = parse_options(PredictFlags, request.options)
        files = [path for source in request.inputs for path in data_files(source)]
        refuse_overwrite(files, request.out)

        results = self.tag(_read_files(files, self.vocabulary.fields, flags), flags.threshold)
        lines = map(msgspec.json.encode, results)
        if request.out:
            say(f"predict: {counted(write_lines(request.out, lines), 'document')} → {request.out}")
        else:
            say(f"predict: {counted(_print_lines(lines), 'document')}")

    def in_memory(self, data: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Tag a text, several, or records, and return a DataFrame with a row for each."""
        import pandas as pd  # which the command can do without

        refuse_flags(options.keys() - {"threshold"}, "texts in memory")
        flags = parse_options(PredictFlags, options)
        if len(data) != 1 or not isinstance(data[0], Iterable) or isinstance(data[0], bytes):
            raise UserError(f"a tagger takes one argument: {ACCEPTED}")
        (given,) = data

        results = self.tag(_read_memory(given, self.vocabulary.fields), flags.threshold)
        index = given.index if isinstance(given, pd.Series | pd.DataFrame) else None
        return pd.DataFrame(list(results), index, columns=["id", "tags", "scores"])


class TextReader:
    """Gives a record's id and text, from the fields that training read or, failing one, `text`."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.needed = stored.get(NEEDED, ())
        fields = {key: value for key, value in stored.items() if key != NEEDED}
        self.trained = Fields.model_validate(fields | {"id": fields["id"] or "id"})
        names = list(dict.fromkeys([*self.trained.text, "text"]))
        self.accepted = self.trained.model_copy(update={"text": names})

    def __call__(self, record: Record) -> Text:
        absent = [name for name in self.trained.text if name not in record]
        if not absent:
            return id_and_text(record, self.trained)
        if record.keys().isdisjoint(self.accepted.text):
            found = listed(map(str, record), 8)
            raise BadRecord(f"has none of {listed(self.accepted.text)}, only {found}")
        if "text" not in record:
            for name in absent:
                self._check_absent(name, record)
        return id_and_text(record, self.accepted)

    def _check_absent(self, name: str, record: Record) -> None:
        """Refuse a record that has the field under another name, or may not go without it."""
        for other in map(str, record):
            if other not in self.accepted.names and resembles(name, other):
                raise BadRecord(f"has no {name}, which the model reads, but has {other}")
        if name in self.needed:
            raise BadRecord(f"has no {name}, which the model reads; give it, even if empty")


def _read_files(
    files: Sequence[Path], stored: Mapping[str, Any], flags: PredictFlags
) -> Iterator[Text]:
    backslashes = flags.model_dump(include={"backslashes"}, exclude_unset=True)
    reader = TextReader({**stored, "key": flags.key, **backslashes})
    # Training's encoding is for a file that is not Unicode, which shows by itself.
    code_page = reader.trained.encoding or CODE_PAGE
    dialect = replace(reader.accepted.dialect, encoding=flags.encoding, code_page=code_page)
    for path in files:
        yield from read_records(path, reader.accepted, reader, Rejects(), dialect)


def _read_memory(given: Any, stored: Mapping[str, Any]) -> Iterator[Text]:
    import pandas as pd

    if isinstance(given, pd.DataFrame):
        given = given.astype(object).where(given.notna(), None).to_dict("records")
    elif isinstance(given, dict) and all(map(pd.api.types.is_list_like, given.values())):
        raise UserError(f"a mapping of columns must be made a DataFrame; give {ACCEPTED}")
    elif isinstance(given, str | dict):
        given = [given]

    reader = TextReader(stored)
    for place, item in enumerate(given):
        if isinstance(item, dict):
            record = item
        elif isinstance(item, str):
            record = {"text": item}
        elif pd.isna(item) is True:
            record = {"text": ""}
        else:
            raise UserError(f"document {place:,}: is a {type(item).__name__}; give {ACCEPTED}")
        try:
            yield reader(record)
        except BadRecord as error:
            raise UserError(f"document {place:,}: {error}") from None


def _print_lines(lines: Iterable[bytes]) -> int:
    count = 0
    for line in lines:
        sys.stdout.buffer.write(line + b"\n")
        count += 1
    return count
