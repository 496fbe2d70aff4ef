"""A Hugging Face encoder, here a tiny BERT with random weights that needs no download."""

import contextlib
import json
import shutil

import pytest
import torch

from stages.engine.outputs.model_file import MODEL, load_model
from stages.tags.dataset.shards import Tokenized
from stages.tags.model.batches import collate
from tests.projects import stagewise

pytestmark = pytest.mark.slow


@pytest.fixture
def encoder(tags, tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    texts = (tags.root / "data/documents/train.jsonl").read_text().splitlines()
    words = sorted({word for line in texts for word in json.loads(line)["text"].split()})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = BertModel(
        BertConfig(
            vocab_size=len(vocabulary), num_hidden_layers=1, max_position_embeddings=48, **sizes
        )
    )
    model.save_pretrained(tmp_path / "bert")
    BertTokenizer({word: n for n, word in enumerate(vocabulary)}).save_pretrained(tmp_path / "bert")
    tags.set("tokenize.encoder", str(tmp_path / "bert"))
    tags.run_here("tags.tokenize")
    return model.state_dict()


def test_an_encoder_learns_and_its_model_file_needs_nothing_else(tags, encoder, tmp_path):
    tags.configure(model={"backbone_lr": 1})
    tags.run_here("train")
    shutil.rmtree(tmp_path / "bert")
    tags.run_here("evaluate")
    assert tags.json("metrics/eval.json")["micro"]["f1"] > 0.7
    shutil.move(tags.root / "data/documents/test.jsonl", tmp_path)
    shutil.rmtree(tags.root / "data")
    assert '"tags":["' in stagewise("predict", tags.root / MODEL, tmp_path / "test.jsonl").stdout

    trained = load_model(tags.root / MODEL)
    texts = [Tokenized(torch.arange(5, end).numpy()) for end in (9, 30)]
    alone, padded = (collate(texts[:count], trained.task.vocabulary) for count in (1, 2))
    assert (alone.tokens.shape, padded.tokens.shape) == ((1, 4), (2, 25))
    model = trained.model.eval()
    assert torch.allclose(model(*alone[:2])[0], model(*padded[:2])[0], atol=1e-5)
    many = [Tokenized(torch.arange(5, 6 + 7 * n % 40).numpy()) for n in range(40)]
    each = [model(*collate([it], trained.task.vocabulary)[:2]) for it in many]
    together = model(*collate(many, trained.task.vocabulary)[:2])
    assert torch.allclose(torch.cat(each), together, atol=1e-5)


def test_only_the_chosen_part_of_the_backbone_moves_and_at_its_own_rate(tags, encoder):
    from stages.engine.distributed.world import World
    from stages.engine.training.fit import fit
    from stages.engine.training.job import load_job

    tags.configure(train={"fast_dev_run": True, "weight_decay": 0}, model={"backbone_lr": 0.1})
    for backbone, moving in {
        "frozen": set(),
        "bias": {"bias"},
        "trained": {"bias", "weight"},
    }.items():
        tags.set("model.backbone", backbone)
        with contextlib.chdir(tags.root):
            after = fit(load_job(), World([torch.device("cpu")])).model.backbone.state_dict()
        steps = {
            name: (after[name] - weight).abs().max().item() for name, weight in encoder.items()
        }
        assert {name.rpartition(".")[2] for name in steps if steps[name]} == moving
        assert max(steps.values()) == pytest.approx(0.001 * bool(moving), rel=0.01)  # Adam's first
