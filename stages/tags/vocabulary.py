"""The labels and tokens that a model knows. They come from train, and travel in the model file."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stages.formats.versions import Format
from stages.tags.pretrained import EncoderTokenizer
from stages.tags.terms import TermTokenizer

FORMAT = Format("stagewise.tokens", 1)
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Vocabulary:
    documents: int  # in train
    labels: list[str]  # the most frequent first
    label_counts: list[int]
    max_tokens: int
    fields: dict[str, Any]  # of the user's records
    encoder: dict[str, Any] | None  # or else:
    terms: list[int]
    term_counts: list[int]

    @cached_property
    def tokenizer(self) -> TermTokenizer | EncoderTokenizer:
        if self.encoder:
            return EncoderTokenizer(self.encoder)
        return TermTokenizer(np.array(self.terms), self.max_tokens)


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    FORMAT.require(manifest, folder / MANIFEST)
    return manifest
