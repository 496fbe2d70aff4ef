"""Where the stages keep the documents, and which of those are copies of one another."""

from collections.abc import Iterator
from pathlib import Path

from stagewise.core.fold_paths import in_fold
from stagewise.core.splits import id_hash

SIMULATED = Path("data/simulated.json")
DOCUMENTS = in_fold(Path("data/documents"))
FIELDS = DOCUMENTS / "fields.json"
GENERATED = Path("generated/documents.jsonl")
TOKENS = in_fold(Path("data/tokens"))


def split_path(split: str, folder: Path = DOCUMENTS) -> Path:
    return folder / f"{split}.jsonl"


def lines_of(split: str) -> Iterator[bytes]:
    with split_path(split).open("rb") as stream:
        yield from stream


def text_hash(text: str) -> int:
    """Hash a text to 64 bits, whatever its case and spacing."""
    return id_hash("".join(text.casefold().split()))
