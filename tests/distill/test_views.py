"""A teacher with the student's vocabulary that reads its own template, and text that the student never gets."""

import json
import shutil

import numpy as np
import pytest
import torch
from datasets import load_from_disk
from support.architectures import build
from support.kiln import chat, pairs, tree
from support.speakers import Speaker
from support.teachers import CHATML, OWN, Plain, as_matrix, bpe, save_teacher

from tokenkiln import KilnError
from tokenkiln.cli.verify import verify_workspace
from tokenkiln.distill.projection import Projector
from tokenkiln.models.inference.model import LanguageModel

ENDS, VOCAB = ["<|done|>", "<|endoftext|>"], 270
EXACT = {"top_k": VOCAB, "store_dtype": "float32"}
PASSAGES = [
    {"context": "Zorn has 12 kilns.", "prompts": ["How many kilns?", "Who has kilns?"], "responses": ["12", "Zorn"]},
    {"context": "Quill is blue.", "prompts": ["What colour?"], "responses": ["It is blue."]},
]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


def params(source, teacher, template=CHATML, **options):
    teachers = {"t": {"path": teacher} | EXACT | options}
    return {
        "tokenizer": {"path": teacher},
        "template": {"jinja": template},
        "sources": {"s": source},
        "teachers": teachers,
    }


def teach(kiln, source, teacher, template=CHATML, more=None, **options):
    kiln.run(params(source, teacher, template, **options) | (more or {}))
    return kiln.ws.teacher("t", "s")


def chats(kiln, *conversations, **options):
    return kiln.source([{"messages": messages} for messages in conversations], "messages", **options)


def expected(teacher, messages, **args):
    """Each answer's rows, from a plain pass on the teacher's prompt for it and its ids."""
    plain = Plain(teacher)
    turns = [
        plain.probs(plain.prompt(messages[:i], **args), plain.encode(message["content"]))
        for i, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    return plain.merged(np.concatenate(turns), ENDS, "<|im_end|>")


def assert_rows(kiln, index, probs):
    rows, example = kiln.ws.teacher("t", "s")[index], kiln.ws.examples("s")[index]
    np.testing.assert_allclose(as_matrix(rows, VOCAB), probs, atol=1e-5)
    labels = example.tokens[example.mask == 1]
    np.testing.assert_allclose(np.exp(rows.actual), probs[range(len(labels)), labels], atol=1e-5)
    assert rows.loss == pytest.approx(-rows.actual.mean(), abs=1e-5)


@pytest.mark.parametrize("split_turns", ["auto", False])
def test_each_turn_follows_the_teachers_own_prompt_for_it(kiln, teacher, split_turns):
    """The teacher's template trims its messages, which must change the history but not the answer."""
    conversations = chat("Hi", "The kiln.", "And?", "It waits", system="Be brief."), chat("Q", "  the clay\n", "R", "b")
    source = chats(kiln, *conversations, split_turns=split_turns)
    teach(kiln, source, teacher, template_args={"greeting": "Hello."})
    for index, messages in enumerate(conversations):
        assert_rows(kiln, index, expected(teacher, messages, greeting="Hello."))
    assert verify_workspace(kiln.root, 2)


def test_mode_train_reads_the_students_very_tokens_and_merges_nothing(kiln, teacher):
    messages, plain = chat("Hi", "The kiln."), Plain(teacher)
    logits = teach(kiln, chats(kiln, messages), teacher, mode="train")
    assert_rows(kiln, 0, plain.probs(plain.prompt(messages[:1], chat_template=CHATML), plain.encode("The kiln.")))
    assert (logits.own, logits.view) == (logits, None)


@pytest.mark.parametrize("temperature", [1, 2])
def test_the_probability_of_ending_goes_to_the_students_terminator(kiln, tmp_path, temperature):
    model, ids = build(vocab_size=VOCAB, hidden_size=32, tie_word_embeddings=False), bpe().get_vocab()
    with torch.no_grad():
        for parameter in model.model.layers.parameters():
            parameter.zero_()
        model.model.embed_tokens.weight.fill_(1)
        model.lm_head.weight.fill_(-2)
        for token, probability in {"<|im_end|>": 0.7, "<|endoftext|>": 0.1, ".": 0.2}.items():
            model.lm_head.weight[ids[token]] = np.log(probability) / 32
    teacher = save_teacher(tmp_path / "m", CHATML, model=model)
    rows = teach(kiln, chats(kiln, chat("Hi", "a")), teacher, top_k=3, temperature=temperature)[0]
    shares = np.array([0.7, 0.1, 0.2]) ** (1 / temperature) / (np.array([0.7, 0.1, 0.2]) ** (1 / temperature)).sum()
    assert rows.ids[1].tolist() == [ids["<|im_end|>"], ids["."]]
    np.testing.assert_allclose(np.exp(rows.logprobs[1]), [shares[0] + shares[1], shares[2]], atol=1e-4)
    assert np.exp(rows.actual[1]) == pytest.approx(0.8, abs=1e-4)


def test_equal_views_reuse_what_was_stored_and_give_the_same_bytes_if_nothing_is_merged(kiln, tmp_path, computed):
    ends_on_eos = CHATML.replace("<|im_end|>", "<|endoftext|>")
    teacher, source = save_teacher(tmp_path / "m", ends_on_eos), kiln.source(pairs(20))

    def shards(template, **options):
        files = tree(teach(kiln, source, teacher, template, shard_rows=8, **options).path)
        return files | {"manifest.json": None}

    before = shards(ends_on_eos, mode="train")
    computed.clear()
    assert shards("{# written otherwise #}" + ends_on_eos) == shards(ends_on_eos) == before
    assert computed == []


def test_a_teammate_without_the_teachers_files_reuses_equal_views(kiln, tmp_path):
    teacher = save_teacher(tmp_path / "m", CHATML.replace("<|im_end|>", "<|endoftext|>"))
    more = {"tokenizer": {"path": str(shutil.copytree(teacher, tmp_path / "own"))}, "template": "chat"}
    teach(kiln, kiln.source(pairs(5)), teacher, more=more)
    shutil.rmtree(teacher)
    shutil.rmtree(kiln.data / ".work")
    assert teach(kiln, kiln.source(pairs(5)), teacher, more=more, top_k=3)[4].ids.shape[1] == 3
    with pytest.raises(KilnError, match="is pinned but is not on this machine"):
        teach(kiln, kiln.source(pairs(5)), teacher, more=more | {"template": "chatml"})


def test_another_template_for_the_student_repeats_no_teacher_work(kiln, teacher, computed):
    source = chats(kiln, chat("Hi", "The kiln.", "And?", "It waits"), chat("Q", "the clay"))
    teach(kiln, source, teacher, mode="train", template=OWN)
    computed.clear()
    # It drops earlier answers from the history, so that each turn is an example of its own.
    forgetful = CHATML.replace(
        "{{ m.content }}", "{{ m.content if m.role == 'user' or loop.last else '…' ~ m.content }}"
    )
    for template in (OWN, CHATML, forgetful):
        logits = teach(kiln, source, teacher, template)
    assert (computed, len(logits), logits.manifest.without_row) == ([], 3, {})
    assert_rows(kiln, 2, expected(teacher, chat("Q", "the clay")))


def test_an_edit_projects_only_the_shards_near_it(kiln, teacher, computed, monkeypatch):
    rows = [{"prompt": f"Say {i}", "answer": str(i)} for i in range(60)]
    before = tree(teach(kiln, kiln.source(rows), teacher, shard_rows=8, top_k=4).path)
    computed.clear()
    project, calls = Projector.project, []
    monkeypatch.setattr(Projector, "project", lambda *given: calls.append(1) or project(*given))
    rows.insert(3, {"prompt": "New", "answer": "row"})
    logits = teach(kiln, kiln.source(rows), teacher, shard_rows=8, top_k=4)
    kept = [shard.file for shard in logits.manifest.shards if shard.file in before]
    assert sum(computed) < 20 and len(calls) == len(logits.manifest.shards) - len(kept) <= 3
    assert verify_workspace(kiln.root, 61)


def test_a_passage_reaches_the_teacher_and_no_packed_row_or_export(kiln, teacher):
    source = kiln.source(PASSAGES, "context_qa", teacher_only={"context": True})
    teach(kiln, source, teacher, more={"pack": {"val_fraction": 0}})
    assert kiln.texts()[1] == "<|im_start|>user\nWho has kilns?<|im_end|>\n<|im_start|>assistant\nZorn<|im_end|>\n"
    assert_rows(kiln, 1, expected(teacher, chat("Zorn has 12 kilns.\n\nWho has kilns?", "Zorn")))
    assert len(set(kiln.ws.examples("s").groups)) == 3  # so they are held out one by one
    assert "has 12" not in kiln.ws.decode(kiln.ws.dataset("train", "t")[0]["input_ids"])

    kiln.cli("export", "out", "--format", "teacher_logits", "--teacher", "t", "--source", "s")
    exported = [ids for record in load_from_disk(kiln.root / "out") for ids in record["input_ids"]]
    assert list(map(kiln.ws.decode, exported)) == kiln.texts()
    shown = kiln.cli("show", "s", "--row", "2")
    assert "as teacher t reads it" in shown
    assert "<|turn|>USER:\nQuill is blue.\n\nWhat colour?<|done|><|turn|>ASSISTANT:\n⟦It is blue.<|done|>⟧" in shown
    kiln.run(params(source, teacher), "pack report")
    page = (kiln.data / "report/index.html").read_text()
    assert "as t reads it" in page and "&lt;|turn|&gt;" in page


@pytest.mark.parametrize(
    ("own", "default", "told"),
    [
        (None, None, "Use {{ 7*7 }}"),
        ("Mine.", "Usual.", "Mine.\n\nUse {{ 7*7 }}"),
        (None, "Usual.", "Usual.\n\nUse {{ 7*7 }}"),
    ],
)
def test_a_system_prompt_for_teachers_follows_the_rows_own(kiln, teacher, own, default, told):
    row = {"prompt": "Hi", "answer": "There", "system": own, "context": "{{ 7*7 }}"}
    teach(kiln, kiln.source([row], system=default, teacher_only={"system": "Use {{ context }}"}), teacher)
    assert_rows(kiln, 0, expected(teacher, chat("Hi", "There", system=told)))
    assert "Use" not in kiln.texts()[0] and not kiln.ws.examples("s").manifest.unread


def test_a_template_without_a_system_role_gets_that_text_before_the_request(kiln, tmp_path):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + OWN
    teacher = save_teacher(tmp_path / "m", refusing)
    teach(kiln, kiln.source([{"prompt": "Hi", "answer": "There"}], teacher_only={"system": "Secret."}), teacher)
    assert_rows(kiln, 0, expected(teacher, chat("Secret.\n\nHi", "There")))


@pytest.mark.parametrize("mode", ["auto", "train"])
def test_a_teacher_without_a_template_or_in_mode_train_gets_that_text_in_the_students_template(kiln, tmp_path, mode):
    teacher = save_teacher(tmp_path / "m", None if mode == "auto" else OWN)
    source = kiln.source([{"prompt": "Hi", "answer": "There"}], teacher_only={"system": "Secret."})
    teach(kiln, source, teacher, mode=mode)
    plain = Plain(teacher)
    probs = plain.probs(plain.prompt(chat("Hi", system="Secret."), chat_template=CHATML), plain.encode("There"))
    assert_rows(kiln, 0, plain.merged(probs, ["<|endoftext|>"] if mode == "auto" else [], "<|im_end|>"))


def test_the_writer_sees_what_teachers_see(kiln, teacher):
    with Speaker({"": "Twelve"}) as speaker:
        writer = {"engine": "openai", "served_as": "tiny", "url": speaker.url}
        source = kiln.source(PASSAGES[:1], "context_qa", teacher_only={"context": True}, generate=writer)
        teach(kiln, source, teacher)
    assert all("Zorn has 12 kilns." in body["messages"][0]["content"] for body in speaker.bodies)
    assert kiln.texts()[0] == "<|im_start|>user\nHow many kilns?<|im_end|>\n<|im_start|>assistant\nTwelve<|im_end|>\n"
    assert_rows(kiln, 0, expected(teacher, chat("Zorn has 12 kilns.\n\nHow many kilns?", "Twelve")))


def test_a_long_shared_prompt_is_computed_once_in_all_passes_and_shards(kiln, teacher, monkeypatch):
    hidden, sizes = LanguageModel.hidden, []
    monkeypatch.setattr(
        LanguageModel, "hidden", lambda self, ids, *rest: sizes.append(len(ids)) or hidden(self, ids, *rest)
    )
    rows, system = [{"prompt": f"{i}?", "answer": "a"} for i in range(40)], "Q" * 400
    source = kiln.source(rows, teacher_only={"system": system})
    logits = teach(kiln, source, teacher, more={"runtime": {"batch_tokens": 128}}, shard_rows=8)
    assert len(logits.own.manifest.shards) > 2
    assert sum(size > 128 for size in sizes) == 1
    for index in (0, 39):
        assert_rows(kiln, index, expected(teacher, chat(f"{index}?", "a", system=system)))


def test_limits_on_length_go_by_each_models_own_tokens(kiln, teacher):
    short = {"format": {"max_tokens": 40, "overlong": "truncate"}}
    source = kiln.source([{"prompt": "Hi", "answer": "x" * 900}], teacher_only={"system": "Q" * 100})
    logits = teach(kiln, source, teacher, more=short)
    assert len(kiln.ws.examples("s")[0].tokens) == 40
    assert_rows(kiln, 0, expected(teacher, chat("Hi", "x" * len(logits[0]), system="Q" * 100))[:-1])
    with pytest.raises(
        KilnError, match=r"row 1 has 6\d\d tokens as the teacher reads it, and the teacher's context is 512"
    ):
        teach(kiln, source | {"teacher_only": {"system": "Q" * 600}}, teacher, more=short)


def test_with_train_on_all_only_the_answers_have_rows(kiln, teacher):
    logits = teach(kiln, chats(kiln, chat("Hi", "There"), train_on="all"), teacher)
    np.testing.assert_allclose(
        as_matrix(logits[0], VOCAB)[logits[0].counts > 0], expected(teacher, chat("Hi", "There")), atol=1e-5
    )


def test_verify_finds_a_projection_that_is_wrong_and_a_teacher_that_has_changed(kiln, teacher, tmp_path, monkeypatch):
    folder = shutil.copytree(teacher, tmp_path / "m")
    teach(kiln, chats(kiln, chat("Hi", "There")), str(folder))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1, 3]}))
    assert "differs from the teacher's own values" in kiln.cli("verify", "--recompute", "1", ok=False)
    build(vocab_size=VOCAB, hidden_size=32, seed=1).save_pretrained(folder)
    assert "differs from a plain forward pass" in kiln.cli("verify", "--recompute", "1", ok=False)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"teacher_only": {"context": True}}, {}, "teacher_only.context: applies only to format context_qa"),
        ({"teacher_only": {"system": "{{ promt }}"}}, {}, 'teacher_only.system: no row has a column "promt"'),
        ({"teacher_only": {"system": "{{ a"}}, {}, "sources.s.teacher_only.system: not a valid Jinja template"),
        ({"teacher_only": {"system": "a"}, "format": "text"}, {}, "format text makes no chats"),
        ({"teacher_only": {"system": "a"}}, {"positions": "all"}, "positions: all describes the student's very tokens"),
        (
            {},
            {"mode": "train", "template_args": {"a": 1}},
            "with mode: train, the teacher reads the student's template",
        ),
    ],
)
def test_keys_that_cannot_hold_are_refused(kiln, teacher, source, options, message):
    with pytest.raises(KilnError, match=message):
        teach(kiln, kiln.source(pairs(2)) | source, teacher, **options)
