"""What comes from Hugging Face. Its packages are an extra, imported only when they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, import_extra


@contextmanager
def transformers_for(name: str, revision: str | None = None) -> Iterator[Any]:
    transformers = import_extra("transformers", name)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        asked, cause = f"{name} at {revision}" if revision else name, str(error).splitlines()[0]
        raise UserError(f"tokenize.encoder: cannot load {asked}: {cause}") from None


def load_weights(name: str, commit: str | None) -> Any:
    """Load an encoder with torch's own kernels. On a GPU it would download others as it trains."""
    with transformers_for(name, commit) as transformers:
        return transformers.AutoModel.from_pretrained(
            name, revision=commit, dtype="float32", trust_remote_code=False, use_kernels=False
        )


def fetch_encoder(name: str, revision: str | None, most_tokens: int) -> dict[str, Any]:
    """Fetch its weights into the cache, so that training needs no network.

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
    positions = getattr(config, "max_position_embeddings", most_tokens)
    backend.enable_truncation(min(most_tokens, tokenizer.model_max_length, positions))
    return {
        "name": name,
        "revision": commit,
        "config": config.to_json_string(use_diff=False),
        "tokenizer": backend.to_str(),
        "padding": tokenizer.pad_token_id or 0,
    }


class EncoderTokenizer:
    def __init__(self, encoder: dict[str, Any]) -> None:
        tokenizers = import_extra("tokenizers", encoder["name"])
        self.backend = tokenizers.Tokenizer.from_str(encoder["tokenizer"])
        self.padding = encoder["padding"]
        self.size = self.backend.get_vocab_size()

    def __call__(self, text: str) -> NDArray[np.integer]:
        return np.array(self.backend.encode(text).ids or [self.padding])
