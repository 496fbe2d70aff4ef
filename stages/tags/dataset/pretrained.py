"""What comes from Hugging Face. Its packages are an extra, imported only when they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.console import UserError, import_extra


@contextmanager
def transformers_for(name: str) -> Iterator[Any]:
    transformers = import_extra("transformers", name)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"tokenize.encoder: cannot load {name}: {cause}") from None


def describe_encoder(name: str, most_tokens: int) -> dict[str, Any]:
    """Describe all but its weights in plain values, so that a trained model needs no download."""
    with transformers_for(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if config.is_encoder_decoder or not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it is not an encoder with a fast tokenizer")
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    positions = getattr(config, "max_position_embeddings", most_tokens)
    backend.enable_truncation(min(most_tokens, tokenizer.model_max_length, positions))
    return {
        "name": name,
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
