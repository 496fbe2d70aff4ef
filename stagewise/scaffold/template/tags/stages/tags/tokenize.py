"""Choose labels and terms from train, and write every split as shards of numbers."""

import os

from stagewise import run
from stagewise.core import params
from stagewise.core.console import counted, say
from stagewise.core.files import atomic_folder
from stagewise.tasks.tags.corpus import TOKENS
from stagewise.tasks.tags.tokenize import Tokenize, choose_vocabulary, write_tokens


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each core has a process already
    vocabulary = choose_vocabulary(params.load("tokenize", Tokenize))
    with atomic_folder(TOKENS) as folder:
        sizes = write_tokens(folder, vocabulary)
    say(
        f"tokenize: {counted(sum(sizes.values()), 'document')}, with "
        f"{counted(len(vocabulary.labels), 'label')} and {vocabulary.tokenizer.size:,} kinds of "
        f"token → {TOKENS}"
    )


if __name__ == "__main__":
    run(main)
