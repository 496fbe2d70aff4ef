import json
import shutil
import threading
from itertools import pairwise

import pytest

from stagewise.core.console import UserError
from stagewise.tasks.tags.augment import FORMER_REQUEST
from tests.projects import REPO, stages_run, stagewise
from tests.tags.stand_in import completion, failure, serving

KEY = "sk-only-for-this-test"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as server:
        yield server


def generated(root):
    lines = (root / "generated/documents.jsonl").read_text().split("\n")
    return [json.loads(line) for line in lines if line]


@pytest.fixture
def augment(stage, server, tmp_path):
    """On a train split in which Common has 9 documents, Few 3 and Rare 1."""
    shutil.copy(REPO / "stagewise/scaffold/template/tags/prompt.txt", tmp_path)
    (tmp_path / "data/documents").mkdir(parents=True)
    for split in ("train", "valid", "test"):
        labels = [["Common", "Rare"], *3 * [["Common", "Few"]], *5 * [["Common"]]]
        records = [
            {"id": f"{split} {n}", "text": f"the {split} text of number {n}", "labels": its}
            for n, its in enumerate(labels)
        ]
        (tmp_path / f"data/documents/{split}.jsonl").write_text("\n".join(map(json.dumps, records)))

    def run(**settings):
        stage("augment", model="small", base_url=server.url, **settings)
        return generated(tmp_path)

    return run


def test_a_password_for_the_endpoint_comes_from_the_environment(
    augment, stage, server, monkeypatch
):
    url = server.url.replace("//", "//me:hunter2@")
    with pytest.raises(UserError, match=r"cannot be 'http://\*\*\*@127.*OPENAI_BASE_URL"):
        stage("augment", model="small", base_url=url, tags=["Rare"])
    assert not server.requests
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    stage("augment", model="small", tags=["Rare"], per_tag=1)
    assert [request["key"] for request in server.requests] == ["Basic bWU6aHVudGVyMg=="]


def test_rare_and_named_tags_get_marked_documents_from_real_examples(augment, server, capsys):
    records = augment(min_examples=4, tags=["Common"], per_tag=2)
    assert [it["for"] for it in records] == ["Rare", "Few", "Common", "Rare", "Common", "Rare"]
    assert {it["generated_by"] for it in records} == {"small"}
    assert records[0]["labels"] == ["Common", "Rare"]
    assert "will make 6 calls" in capsys.readouterr().err
    prompts = [it["messages"][0]["content"] for it in server.requests]
    assert "the train text of number 1\n\n---\n\nthe train text of number 2" in prompts[1]
    assert not any("test text" in it or "valid text" in it for it in prompts)
    assert {(it["key"], it["max_completion_tokens"]) for it in server.requests} == {
        (f"Bearer {KEY}", 4000)
    }
    assert not any("max_tokens" in it for it in server.requests)  # reasoning models refuse it


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"request": {"max_tokens": 70}}, {"request": {"max_completion_tokens": 70}}),
        ({"request": {"max_completion_tokens": 70}}, {"request": {"max_tokens": 70}}),
        ({"request": FORMER_REQUEST}, {}),
    ],
)
def test_replies_stay_paid_for_when_the_limit_gets_its_other_name(
    augment, server, tmp_path, before, after
):
    first = augment(tags=["Rare"], per_tag=2, **before)
    assert augment(tags=["Rare"], per_tag=2, **after) == first
    shutil.rmtree(tmp_path / "generated")
    assert augment(tags=["Rare"], per_tag=3, **after)[:2] == first
    assert len(server.requests) == 3


def test_the_cap_holds_and_a_higher_one_pays_only_for_the_rest(augment, server, capsys):
    first = augment(min_examples=9, max_calls=3)
    assert "14 documents are wanted" in capsys.readouterr().err
    assert len(server.requests) == len(first) == 3
    assert augment(min_examples=9, max_calls=5)[:3] == first
    assert len(server.requests) == 5


def test_edits_and_added_lines_outlive_any_change_of_parameters(augment, stage, tmp_path):
    own = {"id": "mine", "text": "Written by hand.", "labels": ["Few"]}
    edited = [*(it | {"text": "Edited."} for it in augment(tags=["Few"], per_tag=3)), own]
    (tmp_path / "generated/documents.jsonl").write_text("\n".join(map(json.dumps, edited)))
    assert augment(tags=["Few"], per_tag=1) == [edited[0], own]
    stage("augment")
    assert generated(tmp_path) == [own]
    assert augment(tags=["Few"], per_tag=3) == edited


def test_bad_replies_are_rejected_and_not_bought_again(augment, server, capsys):
    good = json.dumps({"text": "five words are just enough"})
    server.script += [
        completion(None, refusal="No."),
        completion("I'm sorry, but I can't help with that."),
        completion(good, finish_reason="content_filter"),
        completion(good, finish_reason="length"),
        completion("Here is a document for you, as you asked."),
        completion('{"text": ["a list"]}'),
        completion('{"text": "the new document"}'),
        completion('{"text": "the train text of number 0"}'),
        completion(f"```json\n{good}\n```"),
        (200, {}, "<html>a proxy</html>"),
    ]
    assert [it["text"] for it in augment(tags=["Rare"])] == ["five words are just enough"]
    assert "3 refused, 2 malformed, 1 cut off, 1 too short, 1 copied" in capsys.readouterr().err
    assert len(augment(tags=["Rare"])) == 2
    assert len(server.requests) == 11


@pytest.mark.parametrize(
    ("rejection", "checks"),
    [
        (failure(400, "flagged", "invalid_prompt"), 0),
        (failure(400, "filtered", "content_filter"), 0),
        (failure(400, "the context is 4096 tokens, and you asked for 5120"), 1),
        ((413, {}, "<html>too large</html>"), 1),
    ],
)
def test_a_prompt_that_the_endpoint_rejects_is_counted_and_not_sent_again(
    augment, server, capsys, rejection, checks
):
    server.script += [rejection, *checks * [None], None, rejection]
    for _ in range(2):
        assert len(augment(tags=["Few"], per_tag=5)) == 3
        assert "3 accepted, 2 refused" in capsys.readouterr().err
        assert len(server.requests) == 5 + checks
    prompts = [request["messages"][0]["content"] for request in server.requests]
    assert sum("train text" not in prompt for prompt in prompts) == checks


@pytest.mark.parametrize(
    ("rejection", "answered", "calls"),
    [
        (failure(400, "the cause", "model_not_found"), 0, 2),
        (failure(400, "the cause"), 2, 2),  # as when the credit runs out
        (failure(400, "the cause", "invalid_prompt"), 0, 4),
    ],
)
def test_a_rejection_of_every_prompt_stops_with_its_cause_and_is_not_stored(
    augment, server, rejection, answered, calls
):
    server.script += [*answered * [None], *calls * [rejection]]
    with pytest.raises(UserError, match="the cause"):
        augment(tags=["Few"], per_tag=4)
    assert len(server.requests) == answered + calls
    assert len(augment(tags=["Few"], per_tag=4)) == 4
    assert len(server.requests) == 4 + calls


def test_a_reply_that_ends_in_an_error_is_asked_for_again(
    augment, server, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("stagewise.tasks.tags.augment.FIRST_PAUSE", 0)
    broken = completion('{"text": "It bro', finish_reason="error")
    server.script += [broken, None, broken, broken]
    assert len(augment(tags=["Few"], per_tag=2, retries=1)) == 1
    assert "1 accepted, 1 failed at the endpoint" in capsys.readouterr().err
    assert len(augment(tags=["Few"], per_tag=2)) == 2

    shutil.rmtree(tmp_path / "generated")
    stored = min((tmp_path / "replies").iterdir())  # as 0.5.0 would have left it
    stored.write_text(stored.read_text().replace('"stop"', '"error"'))
    server.requests.clear()
    assert len(augment(tags=["Few"], per_tag=2)) == 2
    assert len(server.requests) == 1

    server.script += 4 * [broken]
    with pytest.raises(UserError, match="failed: finish_reason: error"):
        augment(tags=["Few"], per_tag=9, retries=1)


def test_the_answer_is_read_and_the_thinking_before_it_is_not(augment, server, capsys):
    texts = [f"answer {number} mentions </think> in passing" for number in range(5)]
    draft = json.dumps({"text": "a draft that was thrown away"})
    forms = [
        "%s",
        "<think>Braces {like these.</think>\n\n%s",
        f"<think>\n{draft}\nNo. End with </think>, then answer.</think>```json\n%s\n```",
        "Sorry, let me start again.\n</think>%s",
        "<thinking></thinking>%s",
    ]
    for form, text in zip(forms, texts, strict=True):
        server.script.append(completion(form % json.dumps({"text": text})))
    server.script += [
        completion(f"<think>{draft}</think>I'm sorry, but no."),
        completion(f"<think>{draft}"),
        completion("[" * 100_000),
        (200, {}, "[" * 100_000),
    ]
    assert [record["text"] for record in augment(tags=["Rare"], per_tag=9)] == texts
    assert "2 malformed, 1 refused, 1 not a chat completion" in capsys.readouterr().err


def test_it_waits_as_told_and_keeps_its_pace(augment, server):
    server.script += [failure(429, Retry_After="1.5"), failure(500, Retry_After="0.01")]
    assert len(augment(tags=["Few"], per_tag=4, requests_per_minute=300)) == 4
    waits = [later["at"] - earlier["at"] for earlier, later in pairwise(server.requests)]
    assert waits[0] >= 1.5
    assert sum(waits[1:]) >= 0.5  # four waits of 0.2 s, less the jitter of arriving


def test_calls_overlap_when_asked_to(augment, server):
    server.together = threading.Barrier(3)
    assert len(augment(tags=["Few"], per_tag=6, concurrency=3, retries=0)) == 6


def test_a_failure_keeps_what_was_paid_for_and_the_key_is_written_nowhere(
    augment, server, tmp_path
):
    server.script += [None, None, failure(401, f"Incorrect key {KEY}")]
    with pytest.raises(UserError, match="Incorrect key …"):
        augment(tags=["Few"])
    assert len(server.requests) == 3
    assert len(augment(tags=["Few"])) == 10
    assert len(server.requests) == 11
    assert not any(KEY in path.read_text() for path in tmp_path.rglob("*") if path.is_file())


def test_mistakes_cost_no_call(augment, server, tmp_path):
    with pytest.raises(UserError, match="did you mean Rare"):
        augment(tags=["Rarre"])
    (tmp_path / "prompt.txt").write_text("Write on $topic")
    with pytest.raises(UserError, match=r"prompt\.txt: has \$topic"):
        augment(tags=["Rare"])
    assert server.requests == []


@pytest.mark.slow
def test_what_a_person_strikes_stays_out_and_the_rest_goes_to_train_alone(tagged, tags, server):
    before = tagged.json("data/tokens/manifest.json")
    rare = before["vocabulary"]["labels"][-1]
    tags.configure(augment={"model": "small", "base_url": server.url, "tags": [rare], "per_tag": 3})
    assert stages_run(tags.dvc("repro", "augment")) == ["augment"]
    _, *kept = generated(tags.root)
    kept[0]["text"] = "As a person has put it."
    (tags.root / "generated/documents.jsonl").write_text(
        "".join(json.dumps(it) + "\n" for it in kept)
    )
    assert "`generated/documents.jsonl` changed" in stagewise("report", cwd=tags.root).stdout
    shutil.rmtree(tags.root / "replies")
    assert stages_run(tags.dvc("repro", "tokenize")) == ["augment", "tokenize"]
    assert generated(tags.root) == kept
    assert len(server.requests) == 3
    after = tags.json("data/tokens/manifest.json")
    assert after["sizes"] == before["sizes"] | {"train": before["sizes"]["train"] + 2}
    assert after["test"] == before["test"]
