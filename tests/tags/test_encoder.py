"""A Hugging Face encoder, here a tiny BERT with random weights that needs no download."""

import contextlib
import shutil

import pytest
import torch

from stagewise.tasks.tags.inference import collate
from stagewise.tasks.tags.tokens import Tokenized
from stagewise.training.model_file import MODEL, load_model
from tests.projects import stagewise
from tests.tags.tiny_bert import hub, save_tiny_bert

pytestmark = pytest.mark.slow


@pytest.fixture
def encoder(tags, tmp_path):
    return save_tiny_bert(tags, tmp_path / "bert")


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


def test_tokenize_fetches_the_pinned_weights_and_training_asks_for_nothing(tags, encoder, tmp_path):
    tags.configure(tokenize={"encoder": "some/bert", "encoder_revision": "v1"})
    tags.set("train.fast_dev_run", True)
    with hub(tmp_path / "bert", main=40 * "a", v1=40 * "b") as server:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf/hub")}
        tags.stage("tags.tokenize", env=env)
        assert f"/some/bert/resolve/{40 * 'b'}/model.safetensors" in server.requests
        server.requests.clear()
        tags.stage("train", env=env)
        assert server.requests == []
        tags.set("tokenize.encoder_revision", "v9")
        told = tags.stage("tags.tokenize", env=env, status=2).stderr
        assert "some/bert at v9: v9 is not a valid" in told


def test_only_the_chosen_part_of_the_backbone_moves_and_at_its_own_rate(tags, encoder):
    from stagewise.training.job import load_job
    from stagewise.training.loop import fit
    from stagewise.training.ranks import World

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


def test_a_bag_beside_the_encoder_reads_what_comes_after_its_tokens(tags, encoder):
    for path in (tags.root / "data/documents").glob("*.jsonl"):
        path.write_text(path.read_text().replace('"text":"', '"text":"' + "dear sir " * 20))
    tags.configure(tokenize={"encoder_tokens": 16}, model={"encoded_tokens": 100})
    for stage in ("tags.tokenize", "train", "evaluate"):
        tags.run_here(stage)
    assert tags.json("metrics/eval.json")["micro"]["f1"] > 0.75

    trained = load_model(tags.root / MODEL)
    assert trained.model.share < 0.3  # as every text starts alike
    vocabulary = trained.task.vocabulary
    texts = [Tokenized(vocabulary.tokenizer("dear sir " * count)) for count in (20, 1, *[20] * 9)]
    batch = collate(texts, vocabulary)
    together = trained.model.eval()(*batch[:2])
    assert torch.allclose(
        trained.model(*collate(texts[1:2], vocabulary)[:2]), together[1], atol=1e-5
    )
    assert list(map(len, trained.model.train()(*batch[:2]))) == [11, 7]  # 6 × 16 + 4 tokens
