"""The labels and tokens that a model knows, and the documents on disk as their numbers.

The tokens are a text's terms, or those of an encoder's tokenizer, or first these and then those.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, explaining, import_extra
from stagewise.core.dvc_files import require_hashed
from stagewise.core.files import Format, read_at
from stagewise.io.paths import files_below
from stagewise.io.terms import Terms, TermTokenizer

FORMAT = Format("stagewise.tokens", 2)
MANIFEST = "manifest.json"
PER_SHARD = 200_000  # documents


class EncoderTokenizer:
    """A pretrained encoder's tokenizer, from what `fetch_encoder` stored of it."""

    def __init__(self, encoder: dict[str, Any]) -> None:
        tokenizers = import_extra("tokenizers", encoder["name"])
        with explaining(encoder["name"], "its stored tokenizer is damaged", Exception):
            self.backend = tokenizers.Tokenizer.from_str(encoder["tokenizer"])
        self.padding = encoder["padding"]
        self.size = self.backend.get_vocab_size()

    def __call__(self, text: str) -> NDArray[np.integer]:
        return np.array(self.backend.encode(text).ids or [self.padding])

    def counted(self, tokens: NDArray[np.integer]) -> tuple[NDArray[np.integer], ...]:
        """Keep a text's tokens in their order, each with a count of 1."""
        return tokens, np.ones_like(tokens)


class PairedTokenizer:
    """Gives an encoder's tokens, and then the terms, which are numbered on from the encoder's."""

    def __init__(self, encoder: EncoderTokenizer, terms: TermTokenizer) -> None:
        self.encoder, self.terms = encoder, terms
        self.padding, self.size = encoder.padding, encoder.size + terms.size

    def __call__(self, text: str) -> NDArray[np.integer]:
        return np.concatenate([self.encoder(text), self.encoder.size + self.terms(text)])

    def counted(self, tokens: NDArray[np.integer]) -> tuple[NDArray[np.integer], ...]:
        is_term = tokens >= self.encoder.size
        encoded = np.array([self.padding]) if is_term.all() else tokens[~is_term]
        parts = self.encoder.counted(encoded), self.terms.counted(tokens[is_term])
        return tuple(map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Vocabulary:
    """What tokenize chose from train, which travels in the model file. Counts are of documents."""

    documents: int  # in train
    labels: list[str]  # the most frequent first
    label_counts: list[int]
    max_tokens: int
    fields: dict[str, Any]  # of the user's records
    encoder: dict[str, Any] | None
    terms: list[int]  # the sorted hashes; none with an encoder alone
    term_counts: list[int]
    punctuation: bool = False  # these defaults are for the files that lack the keys
    prefix: int | None = None
    short_text: int = 0
    by_sign: bool = False
    one_label: bool = False  # whether the documents have one label each

    @cached_property
    def term_tokenizer(self) -> TermTokenizer:
        terms = Terms(self.max_tokens, self.punctuation, self.prefix, self.short_text, self.by_sign)
        return TermTokenizer(self.terms, terms)

    @cached_property
    def tokenizer(self) -> TermTokenizer | EncoderTokenizer | PairedTokenizer:
        if not self.encoder:
            return self.term_tokenizer
        encoder = EncoderTokenizer(self.encoder)
        return PairedTokenizer(encoder, self.term_tokenizer) if self.terms else encoder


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
    if Path(name).is_dir():
        require_hashed(files_below(Path(name)))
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


class Tokenized(NamedTuple):
    tokens: NDArray[np.integer]
    labels: Sequence[int] | NDArray[np.integer] = ()
    unit: int = 0

    def packed(self, dtype: str) -> bytes:
        head = np.array([self.unit, len(self.labels), *self.labels], dtype)
        return head.tobytes() + self.tokens.astype(dtype).tobytes()


def write_shards(folder: Path, split: str, documents: Iterable[bytes]) -> int:
    """Write a split's packed documents, and return their number.

    `train-00000.bin` holds documents end to end, each as unsigned integers: its test unit, its
    number of labels, their numbers, and its tokens. `train-00000.idx` holds their byte offsets and
    the file's length, as uint64. All is little-endian.
    """
    documents = iter(documents)
    for shard in count():
        data_path, index_path = _shard_paths(folder, split, shard)
        offsets = [0]
        with data_path.open("wb", buffering=2**20) as stream:
            for document in islice(documents, PER_SHARD):
                offsets.append(offsets[-1] + stream.write(document))
        index_path.write_bytes(np.array(offsets, "<u8").tobytes())
        if (written := len(offsets) - 1) < PER_SHARD:
            break
    return shard * PER_SHARD + written


class Shards:
    """A split's documents. The files are read and not mapped, so memory stays that of a batch."""

    def __init__(self, folder: Path, split: str, length: int, dtype: str) -> None:
        self.length, self.dtype = length, dtype
        shards = range(length // PER_SHARD + 1)
        self._paths = [_shard_paths(folder, split, shard) for shard in shards]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Tokenized]:
        return (self[index] for index in range(self.length))

    def __getitem__(self, index: int) -> Tokenized:
        shard, place = divmod(index, PER_SHARD)
        data_path, index_path = self._paths[shard]
        start, end = np.frombuffer(read_at(index_path, 8 * place, 16), "<u8").tolist()
        numbers = np.frombuffer(read_at(data_path, start, end - start), self.dtype).astype(np.int64)
        unit, label_count = numbers[:2].tolist()
        return Tokenized(numbers[2 + label_count :], numbers[2 : 2 + label_count], unit)


def _shard_paths(folder: Path, split: str, shard: int) -> tuple[Path, Path]:
    return folder / f"{split}-{shard:05}.bin", folder / f"{split}-{shard:05}.idx"
