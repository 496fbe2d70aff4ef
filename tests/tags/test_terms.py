"""Which terms a text has, and how much the bag trusts them."""

import json

import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer

from stagewise.io.terms import FIRST_NGRAM, Terms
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
    tokens = tokenizer(punctuation=punctuation, short_text=0)
    assert [len(tokens(text)) for text in ("?", "😀", "?!")] == known  # the last is a pair too


@pytest.mark.parametrize(("prefix", "known"), [(5, [1, 1]), (8, [1, 0]), (None, [0, 0])])
def test_an_unknown_word_is_known_by_its_first_letters(tokenizer, prefix, known):
    tokens = tokenizer(prefix=prefix, short_text=0)
    assert [len(tokens(word)) for word in ("Reconnecting", "reconcile")] == known
    assert tokens.number("reconnecting") == 0 < tokens.number("reconnection")


@pytest.mark.parametrize("text", ["Top up  my card, twice", "naïve café", "อาหารอร่อยมาก"])
def test_a_short_text_has_the_character_ngrams_that_scikit_learn_finds(text):
    expected = CountVectorizer(analyzer="char_wb", ngram_range=(3, 5)).build_analyzer()(text)
    hashes = Terms(99, True, 5, short_text=len(text)).hashed(text)
    ngrams = hashes[hashes >= FIRST_NGRAM]
    assert (len(ngrams), len(set(ngrams))) == (len(expected), len(set(expected)))
    assert Terms(99, True, 5, short_text=len(text) - 1).hashed(text).max() < FIRST_NGRAM


def test_each_sign_of_a_script_without_spaces_is_a_word():
    terms = Terms(99, True, 5, by_sign=True)
    assert terms.words("很好吃ok, card_fee", with_marks=True) == [
        *"很好吃",
        "ok",
        ",",
        "card",
        "fee",
    ]


def test_a_term_in_as_many_documents_as_the_shrinkage_counts_half():
    vocabulary = Vocabulary(100, ["a", "b"], [50, 10], 8, {}, None, [7, 9], [10, 90])
    shrunk, plain = (BagOfTerms(vocabulary, Model(shrinkage=it)).eval() for it in (10, 0))
    torch.nn.init.normal_(shrunk.vectors)
    plain.load_state_dict(shrunk.state_dict())
    text = torch.tensor([[1, 2]]), torch.ones(1, 2)
    assert not torch.allclose(shrunk(*text), plain(*text), atol=1e-3)
    plain.vectors.data[1:] *= torch.tensor([[0.5], [0.9]])
    assert torch.allclose(shrunk(*text), plain(*text), atol=1e-6)
