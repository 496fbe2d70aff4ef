"""Where each stage's output lands."""

from pathlib import Path

SIMULATED = Path("data/simulated.json")
DOCUMENTS = Path("data/documents")
FIELDS = DOCUMENTS / "fields.json"
GENERATED = Path("generated/documents.jsonl")
TOKENS = Path("data/tokens")


def documents_of(split: str, folder: Path = DOCUMENTS) -> Path:
    return folder / f"{split}.jsonl"
