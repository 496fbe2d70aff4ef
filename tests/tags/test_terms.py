"""Which terms a text has, and how much the bag trusts them."""

import json

import pytest
import torch

from stagewise.tasks.tags.networks import BagOfTerms, Model
from stagewise.tasks.tags.tokens import Vocabulary


@pytest.fixture
def tokenizer(stage, tmp_path):
    """Gives the tokenizer that tokenize makes, with these settings, of a corpus of two texts."""
    texts = ["reconnection is fast", "really?! 😀"] * 20
    for split in ("train", "valid", "test"):
        own = texts if split == "train" else [f"only in {split}"]
        records = [{"id": f"{split}{n}", "text": it, "labels": "a"} for n, it in enumerate(own)]
        (tmp_path / "corpus").mkdir(exist_ok=True)
        (tmp_path / f"corpus/{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
    stage("convert", source="corpus", id="id", text=["text"], labels="labels")
    stage("augment")

    def made(**settings):
        stage("tokenize", **settings)
        manifest = json.loads((tmp_path / "data/tokens/manifest.json").read_text())
        return Vocabulary(**manifest["vocabulary"]).tokenizer

    return made


@pytest.mark.parametrize(("punctuation", "known"), [(True, [1, 1, 3]), (False, [0, 0, 0])])
def test_marks_and_emoji_are_words_unless_that_is_switched_off(tokenizer, punctuation, known):
    tokens = tokenizer(punctuation=punctuation)
    assert [len(tokens(text)) for text in ("?", "😀", "?!")] == known  # the last is a pair too


@pytest.mark.parametrize(("prefix", "known"), [(5, [1, 1]), (8, [1, 0]), (None, [0, 0])])
def test_an_unknown_word_is_known_by_its_first_letters(tokenizer, prefix, known):
    tokens = tokenizer(prefix=prefix)
    assert [len(tokens(word)) for word in ("Reconnecting", "reconcile")] == known
    assert tokens.number("reconnecting") == 0 < tokens.number("reconnection")


def test_a_term_in_as_many_documents_as_the_shrinkage_counts_half():
    vocabulary = Vocabulary(100, ["a", "b"], [50, 10], 8, {}, None, [7, 9], [10, 90])
    shrunk, plain = (BagOfTerms(vocabulary, Model(shrinkage=it)).eval() for it in (10, 0))
    torch.nn.init.normal_(shrunk.vectors)
    plain.load_state_dict(shrunk.state_dict())
    text = torch.tensor([[1, 2]]), torch.ones(1, 2)
    assert not torch.allclose(shrunk(*text), plain(*text), atol=1e-3)
    plain.vectors.data[1:] *= torch.tensor([[0.5], [0.9]])
    assert torch.allclose(shrunk(*text), plain(*text), atol=1e-6)
