"""A synthetic corpus in allMeSH's layout: made-up words, of which each tag has a few."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stagewise.core import params
from stagewise.core.console import progress
from stagewise.io.json_records import write_lines

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
COMMON_WORDS = 20_000  # the lexicon starts with these, and the words of each tag follow
WORDS_PER_TAG = 6
TITLE_WORDS = 8


class Simulate(params.Section):
    documents: int = Field(3000, ge=3, description="Synthetic documents to write.")
    labels: int = Field(40, ge=1, le=50_000, description="Number of tags; most of them are rare.")
    words: int = Field(120, ge=20, description="Words in a document, on average.")
    seed: int = Field(0, ge=0, description="Seed of the corpus.")


def synthetic_articles(settings: Simulate) -> Iterator[dict[str, object]]:
    rng = np.random.default_rng(settings.seed)
    spellings = ["".join(syllables) for syllables in product(SYLLABLES, repeat=3)]
    lexicon = rng.permutation(np.array(spellings, object))

    def zipf(among: int, count: int) -> NDArray[np.int64]:
        return ((among + 1) ** rng.random(count)).astype(int) - 1

    for number in range(settings.documents):
        tags = np.unique(zipf(settings.labels, 1 + rng.poisson(3)))
        # A text may fail to mention a tag, or mention another's word, so no model can be perfect.
        mentioned = np.repeat(tags, rng.poisson(3, len(tags)))
        mentioned = np.append(mentioned, zipf(settings.labels, 1))
        keywords = mentioned * WORDS_PER_TAG + rng.integers(WORDS_PER_TAG, size=len(mentioned))
        common = zipf(COMMON_WORDS, rng.poisson(settings.words))
        words = lexicon[rng.permutation(np.append(common, COMMON_WORDS + keywords))].tolist()
        yield {
            "journal": "Synthetic",
            "meshMajor": [lexicon[COMMON_WORDS + tag * WORDS_PER_TAG].title() for tag in tags],
            "year": str(2000 + number % 25),
            "abstractText": " ".join(words[TITLE_WORDS:]),
            "pmid": str(number + 1),
            "title": " ".join(words[:TITLE_WORDS]),
        }


def write_corpus(path: Path, settings: Simulate) -> None:
    """Write the articles as one JSON object, with a line for each."""
    total = settings.documents

    def lines() -> Iterator[bytes]:
        yield b'{"articles":['
        articles = progress(synthetic_articles(settings), "simulate", total, "document")
        for number, article in enumerate(articles, 1):
            yield msgspec.json.encode(article) + (b"," if number < total else b"]}")

    write_lines(path, lines())
