"""The labels and tokens that a model knows. They come from train, and travel in the model file.

Without an encoder, the tokens are terms: a text's words, their first letters, its pairs of words,
and the words of its title once more. They are hashed, so that counting them takes the same memory
for any corpus. With an encoder, they are those of its tokenizer. Hugging Face's packages are an
extra, imported only then.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, import_extra
from stagewise.core.files import Format

BUCKETS = 2**24  # of the terms' hashes
WORD = re.compile(r"\w+")
WORD_OR_MARK = re.compile(r"\w+|[^\w\s]")
PAIR, TITLE = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)  # odd, to mix the bits
FORMAT = Format("stagewise.tokens", 1)
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Terms:
    """The settings that say which terms a text has."""

    max_words: int
    punctuation: bool
    prefix: int | None

    def hashed(self, text: str) -> NDArray[np.uint32]:
        """Hash a text's terms. A first line that has others after it is the title."""
        title, _, body = text.casefold().partition("\n")
        split = (WORD_OR_MARK if self.punctuation else WORD).findall
        words = split(title)
        in_title = len(words) if body else 0
        words = (words + split(body))[: self.max_words]
        single = _hashes(words)
        pairs = single[:-1] * PAIR + single[1:]
        titled = single[:in_title] * TITLE
        return np.concatenate([single, pairs, titled, _hashes(self._prefixes(words))]) >> 8

    def _prefixes(self, words: list[str]) -> list[str]:
        if not self.prefix:
            return []
        return [f"{word[: self.prefix]}-" for word in words if len(word) >= self.prefix]


def _hashes(words: list[str]) -> NDArray[np.uint32]:
    return np.fromiter(map(crc32, map(str.encode, words)), np.uint32, len(words))


class TermTokenizer:
    """Numbers the terms that it knows from 1, and drops the others; 0 pads."""

    padding = 0

    def __init__(self, known: NDArray[np.integer], terms: Terms) -> None:
        self.known = known.astype(np.uint32)  # hashes, sorted
        self.terms = terms
        self.size = len(known) + 1

    def __call__(self, text: str) -> NDArray[np.integer]:
        numbers = self._numbers(np.sort(self.terms.hashed(text)))
        return numbers[numbers > 0]

    def number(self, word: str) -> int:
        """Give the number of a whole word, or 0, which no text has, if it is unknown."""
        return int(self._numbers(self.terms.hashed(word))[0])

    def _numbers(self, terms: NDArray[np.uint32]) -> NDArray[np.integer]:
        places = np.searchsorted(self.known, terms)
        return np.where(self.known.take(places, mode="clip") == terms, places + 1, 0)


class EncoderTokenizer:
    """A pretrained encoder's tokenizer, from what `fetch_encoder` stored of it."""

    def __init__(self, encoder: dict[str, Any]) -> None:
        tokenizers = import_extra("tokenizers", encoder["name"])
        self.backend = tokenizers.Tokenizer.from_str(encoder["tokenizer"])
        self.padding = encoder["padding"]
        self.size = self.backend.get_vocab_size()

    def __call__(self, text: str) -> NDArray[np.integer]:
        return np.array(self.backend.encode(text).ids or [self.padding])


@dataclass(frozen=True)
class Vocabulary:
    """What tokenize chose from train. Counts are of training documents."""

    documents: int  # in train
    labels: list[str]  # the most frequent first
    label_counts: list[int]
    max_tokens: int
    fields: dict[str, Any]  # of the user's records
    encoder: dict[str, Any] | None
    terms: list[int]  # the sorted hashes; none with an encoder
    term_counts: list[int]
    punctuation: bool = False  # these defaults are for the files that lack the keys
    prefix: int | None = None

    @cached_property
    def tokenizer(self) -> TermTokenizer | EncoderTokenizer:
        if self.encoder:
            return EncoderTokenizer(self.encoder)
        terms = Terms(self.max_tokens, self.punctuation, self.prefix)
        return TermTokenizer(np.array(self.terms), terms)


@contextmanager
def transformers_for(name: str, revision: str | None = None) -> Iterator[Any]:
    """Give the package, silenced, and explain the block's failure to load that encoder."""
    transformers = import_extra("transformers", name)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        asked = f"{name} at {revision}" if revision else name
        cause = str(error).splitlines()[0]
        raise UserError(f"tokenize.encoder: cannot load {asked}: {cause}") from None


def load_weights(name: str, commit: str | None) -> Any:
    """Load an encoder with torch's own kernels. On a GPU it would download others as it trains."""
    with transformers_for(name, commit) as transformers:
        return transformers.AutoModel.from_pretrained(
            name, revision=commit, dtype="float32", trust_remote_code=False, use_kernels=False
        )


def fetch_encoder(name: str, revision: str | None, max_tokens: int) -> dict[str, Any]:
    """Fetch an encoder's weights into the cache, so that training needs no network.

    Describe the rest in plain values, so that a trained model needs no cache either.
    """
    is_folder = Path(name).is_dir()
    if revision and is_folder:
        raise UserError(
            f"params.yaml: tokenize.encoder_revision does not apply to a folder, {name}"
        )
    with transformers_for(name, revision) as transformers:
        # The cache names a folder by its commit. A branch may move before training starts.
        cached = transformers.utils.cached_file(name, "config.json", revision=revision)
        commit = None if is_folder else Path(cached).parent.name
        options = {"revision": commit, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        if config.is_encoder_decoder or not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it is not an encoder with a fast tokenizer")
    load_weights(name, commit)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    positions = getattr(config, "max_position_embeddings", max_tokens)
    backend.enable_truncation(min(max_tokens, tokenizer.model_max_length, positions))
    return {
        "name": name,
        "revision": commit,
        "config": config.to_json_string(use_diff=False),
        "tokenizer": backend.to_str(),
        "padding": tokenizer.pad_token_id or 0,
    }
