"""A model writes a source's answers: what it is asked, what is kept, and that no sample is written twice."""

import shutil
import sys
from itertools import islice

import pytest
from support.kiln import CHARS, SMOL, chat, tree
from support.models import digit_writer, load, save_tiny
from support.team import edit, teammate
from support.vllm import Vllm, is_probe
from transformers import AutoTokenizer

from tokenkiln import KilnError
from tokenkiln.models.engine import TokenEngine

END = "<|endoftext|>"


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return {"path": save_tiny(tmp_path_factory.mktemp("writer"), digit_writer()), "mode": "raw", "n": 4}


@pytest.fixture
def written(monkeypatch):
    """The number of samples in each run of a model."""
    counts, write = [], TokenEngine.complete

    def counted(self, prompts, settings):
        counts.append(len(prompts))
        return write(self, prompts, settings)

    monkeypatch.setattr(TokenEngine, "complete", counted)
    return counts


def questions(count):
    return [{"prompt": f"Number {i}?", "answer": f"${1 + i % 3}.0"} for i in range(count)]


def solved(kiln, writer, rows=None, **options):
    return CHARS | {"sources": {"s": kiln.source(rows or questions(12), generate=writer, **options)}}


def samples(kiln, name="s"):
    lines = kiln.answered(name)
    return [[each["message"]["content"] for q in line["questions"] for each in q["answers"]] for line in lines]


@pytest.mark.parametrize("keep", ["all", "first", "shortest"])
def test_the_check_keeps_right_and_finished_samples(kiln, writer, keep):
    kiln.run(solved(kiln, writer | {"max_new_tokens": 4}, check={"score": "number", "keep": keep}))
    expected, texts = [], samples(kiln)
    for row, own in enumerate(texts):
        right = [text for text in own if text[0] == str(1 + row % 3) and len(text) < 4]
        kept = {"all": right, "first": right[:1], "shortest": sorted(right, key=len)[:1]}[keep]
        expected += [[text + END] for text in kept]
    assert kiln.targets() == expected
    dropped = kiln.ws.examples("s").manifest.dropped
    assert len(expected) + sum(dropped.values()) == 48
    cut = sum(len(text) == 4 for own in texts for text in own)
    assert [count for reason, count in dropped.items() if "cut off" in reason] == [cut]
    assert "0 with faults" in kiln.cli("verify")


@pytest.mark.slow
def test_the_users_function_and_the_report(kiln, writer, written):
    rows = [{"prompt": f"<b>{i}</b>?", "wanted": "2"} for i in range(9)]
    kiln.params(solved(kiln, writer, rows, check={"_target_": "rules.accept", "args": {"most": 2}}))
    for test in ("text[0] == row['wanted']", "text[0] != row['wanted'] and True"):
        kiln.write("rules.py", f"def accept(text, row, most):\n    return {test} and len(text) <= most\n")
        sys.modules.pop("rules", None)  # the stages share this process
        kiln.repro()
        passing = [t for own in samples(kiln) for t in own if len(t) <= 2 and (t[0] == "2") == ("==" in test)]
        assert kiln.targets() == [[text + END] for text in passing]
    page = (kiln.data / "report/index.html").read_text()
    assert (written, "<b>0" in page, "&lt;b&gt;0" in page) == ([36], False, True)
    assert f"{len(passing) / 36:.1%}" in page
    assert ": kept<" in page
    for result, said in [
        ("row['absent']", "raised KeyError"),
        ("False, 'no'", "returned (False"),
        (0.1, "returned 0.1"),
    ]:
        kiln.write("rules.py", f"def accept(text, row, most):\n    return {result}\n")
        sys.modules.pop("rules")
        kiln.repro(ok=False)
        assert f"row 1: rules.accept {said}" in kiln.output


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.slow
def test_no_sample_is_written_twice(kiln, writer, written, tmp_path, elsewhere):
    shutil.copytree(writer["path"], kiln.root / "m")
    kiln.params(solved(kiln, writer | {"path": "m", "max_new_tokens": 3}))
    assert "48 of 48 samples, at most 144 tokens" in kiln.cli("status")
    kiln.repro()
    first = samples(kiln)

    def step(change, rows=None):
        nonlocal kiln
        if elsewhere:
            kiln = teammate(kiln, tmp_path / f"at{len(list(tmp_path.iterdir()))}", tmp_path / "remote")
        if rows:
            kiln.write("rows.jsonl", rows)
        edit(kiln, change)
        written.clear()
        kiln.repro(pull=elsewhere)
        return sum(written)

    def all_but_the_writer(params):
        params["template"] = "chatml"
        params["sources"] = {"t": params["sources"]["s"] | {"check": {"score": "number"}}}

    assert step(lambda params: params["sources"]["s"]["generate"].update(n=8)) == 48
    assert [own[:4] for own in samples(kiln)] == first
    assert step(all_but_the_writer, [{"prompt": "New?", "answer": "1"}, *questions(11)[::-1]]) == 8
    assert [own[:4] for own in samples(kiln, "t")[:0:-1]] == first[:11]
    cut = sum(len(text) == 3 for own in samples(kiln, "t") for text in own)
    assert step(lambda params: params["sources"]["t"]["generate"].update(max_new_tokens=30)) == cut > 0


def test_a_stopped_run_resumes(kiln, writer, written, monkeypatch):
    params = solved(kiln, writer)
    kiln.run(params)
    whole, write = tree(kiln.data / "generated/s"), TokenEngine.complete
    shutil.rmtree(kiln.data / "generated/s")

    def stopped(*arguments):
        yield from islice(write(*arguments), 20)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TokenEngine, "complete", stopped)
        kiln.run(params)
    journal = kiln.data / ".work/resume/generate-s.jsonl"
    journal.write_bytes(journal.read_bytes()[:-5])
    kiln.run(params | {"runtime": {"cache_tokens": 1}})
    assert (written, tree(kiln.data / "generated/s")) == ([48, 48, 29], whole)


def test_rows_are_chosen_first_and_stop_strings_end_a_sample(kiln, writer, written):
    rows = [{"prompt": f"{i}?", "stars": i} for i in range(6)] + [{"prompt": " ", "stars": 9}]
    kiln.run(solved(kiln, writer | {"stop": "!"}, rows, where="stars >= 4"))
    assert written == [8]
    assert {target for (target,) in kiln.targets()} <= {digit + END for digit in "123"}
    dropped = kiln.ws.examples("s").manifest.dropped
    assert (dropped["left out by where"], sum(dropped.values())) == (4, 5)


def test_a_local_model_keeps_to_its_budget_too(kiln, writer, written):
    with pytest.raises(KilnError, match=r"max_total_tokens: its 200 are used up, with 2[01]"):
        kiln.run(solved(kiln, writer | {"max_new_tokens": 4, "max_total_tokens": 200}))
    kiln.run(solved(kiln, writer | {"max_new_tokens": 4}))
    made = kiln.json("generated/s/manifest.json")
    assert (written, made["prompt_tokens"] > 48 * 8, sum(made["ended"].values())) == ([48, written[1]], True, 48)
    assert 48 - 21 <= written[1] <= 48 - 13


def test_a_prompt_that_the_writer_would_not_see_in_full_is_not_asked(kiln, writer, written):
    tools = [{"type": "function", "function": {"name": "rain", "parameters": {}}}]
    source = kiln.source(
        [{"messages": chat("1?")}, {"messages": chat("2?"), "tools": tools}], "messages", generate=writer
    )
    kiln.run({"tokenizer": {"char": True}, "template": "chatml", "sources": {"s": source}})
    assert written == [4]
    assert any("would not see all of the prompt" in reason for reason in kiln.ws.examples("s").manifest.dropped)


def test_vllm_gets_a_seed_for_each_sample(kiln, writer):
    server = Vllm(digit_writer(), root=writer["path"])
    try:
        params = solved(kiln, writer | {"engine": "vllm", "top_p": 0.9, "temperature": 0.7}, questions(3))
        kiln.run(params | {"runtime": {"servers": [server.url]}})
    finally:
        server.stop()
    bodies = [body for body in server.bodies if "seed" in body and not is_probe(body)]
    assert len({body["seed"] for body in bodies}) == len(bodies) == len(kiln.targets()) == 12
    assert {(body["temperature"], body["top_p"]) for body in bodies} == {(0.7, 0.9)}


@pytest.mark.slow
def test_a_real_model_answers_a_chats_last_turn_for_a_student_with_another_tokenizer(kiln):
    messages = chat("Hello", "Hi!", "What is the capital of France? Be brief.")
    rows = [{"messages": messages}, {"messages": [*messages, {"role": "assistant", "content": "Lyon"}]}]
    source = kiln.source(rows, "messages", generate=SMOL | {"max_new_tokens": 30})
    kiln.run({"tokenizer": {"char": True}, "template": "chatml", "sources": {"s": source}})
    tokenizer = AutoTokenizer.from_pretrained(SMOL["repo"])
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = load(SMOL["repo"]).generate(**given, max_new_tokens=30, do_sample=False)[0, given.input_ids.shape[1] : -1]
    assert kiln.targets() == [[tokenizer.decode(ids) + "<|im_end|>"]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generate": {"temperature": 0}}, "all 4 samples would be the same"),
        ({"generate": {"n": 1, "top_p": 0.9}}, "greedy"),
        ({"generate": {"temprature": 1}}, 'Did you mean "temperature"'),
        ({"format": "text"}, "no prompts to answer"),
        ({"check": {"score": "choice"}}, "check.score"),
        ({"check": {"_target_": "nowhere.accept"}}, "nowhere"),
        ({"check": {"score": "number"}}, 'has no "answer"'),
    ],
)
def test_mistakes_are_found_before_the_model_works(kiln, writer, written, options, message):
    source = kiln.source([{"prompt": "a?"}]) | options | {"generate": writer | options.get("generate", {})}
    with pytest.raises(KilnError, match=message):
        kiln.run(CHARS | {"sources": {"s": source}})
    assert not written


def test_samples_that_a_server_cut_off_are_written_again_once_it_has_more_room(kiln, writer, written):
    def run(max_model_len):
        server.max_model_len = max_model_len
        served = writer | {"engine": "vllm", "served_as": "tiny", "max_new_tokens": 99}
        kiln.run(solved(kiln, served, questions(9)) | {"runtime": {"servers": [server.url]}})
        return kiln.json("generated/s/manifest.json")["ended"].get("context", 0)

    server = Vllm(digit_writer())
    try:
        cut_off = run(len("Number 1?") + 2)
        assert 0 < cut_off < 36
        assert (run(len("Number 1?") + 2), written) == (cut_off, [36])
        assert (run(512), written) == (0, [36, cut_off])
    finally:
        server.stop()
    assert len(kiln.targets()) == 36
