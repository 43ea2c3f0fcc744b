"""Whatever changes a result runs its stage again, and nothing that was paid for is asked for twice."""

import json
import os
import shutil
import signal
import threading
from importlib.metadata import version

import psutil
import pytest
from support.kiln import CHARS, Kiln, pairs, tree
from support.processes import has_ended
from support.speakers import Speaker
from support.team import edit, teammate

from tokenkiln import KilnError
from tokenkiln.preparation.samples import writing_pieces

pytestmark = pytest.mark.slow

CHECK = """
import json, os, pathlib

def accept(text, row):
    with open("calls.log", "a") as log:
        log.write("call\\n")
    banned = pathlib.Path("banned.txt").read_text().split() if pathlib.Path("banned.txt").exists() else []
    if os.path.isfile("extra.txt"):
        banned += open("extra.txt", "r+").read().split()
    key = open(".env").read() if os.path.exists(".env") else ""
    for file in pathlib.Path("lists").glob("*.json"):
        banned += json.loads(file.read_text())
    return not any(word in row["prompt"] for word in banned)
"""
GENERATOR = """
def make():
    word = open("word.txt").read()

    def generate(ask):
        with open("calls.log", "a") as log:
            log.write("call\\n" * len(ask.prompts))
        return [{"tokens": ask.encode(word)} for _ in ask.prompts]

    return generate
"""


def calls(kiln):
    """The calls of the user's code since the last look."""
    log = kiln.root / "calls.log"
    count = len(log.read_text().split()) if log.exists() else 0
    log.unlink(missing_ok=True)
    return count


@pytest.fixture
def speaker():
    with Speaker({"": "Yes"}) as server:
        yield server


def hosted(kiln, speaker, rows, **options):
    """A source whose answers the speaker writes."""
    source = kiln.source(rows, generate={"engine": "openai", "served_as": "tiny"}, **options)
    return CHARS | {"sources": {"s": source}, "runtime": {"servers": [speaker.url]}}


@pytest.fixture
def checked(kiln, speaker):
    kiln.write("checks.py", CHECK)
    kiln.write("banned.txt", "7")
    kiln.write("lists/a.json", "[]")
    kiln.params(hosted(kiln, speaker, pairs(8), check={"_target_": "checks.accept"}))
    kiln.repro()
    assert (calls(kiln), len(kiln.ws.examples("s"))) == (8, 7)
    return kiln


@pytest.mark.parametrize("command", [("dvc", "repro"), ("tokenkiln", "repro")])
def test_a_single_stage_runs_on_todays_settings(kiln, command):
    kiln.params(CHARS | {"sources": {"s": kiln.source(pairs(9))}})
    kiln.repro()
    edit(kiln, lambda params: params.update(pack={"seq_len": 48}, format={"max_tokens": 21}))
    kiln.shell(*command, "-s", "format@s", "pack")
    assert kiln.json("packed/manifest.json")["seq_len"] == 48
    assert 0 < len(kiln.ws.examples("s")) < 9
    if command[0] == "tokenkiln":  # which also sees the keys of a source
        edit(kiln, lambda params: params["sources"]["s"].update(limit=1))
        kiln.shell(*command, "--downstream", "download@s")
        assert len(kiln.ws.examples("s")) == 1
        kiln.write("rows.jsonl", pairs(2))
        assert "download@s, generate@s, format@s must run first" in kiln.shell(*command, "-s", "pack")
        assert "the file rows.jsonl changed" in kiln.cli("export", "out", ok=False)
        kiln.write("rows.jsonl", pairs(9))
    assert kiln.repro() <= {"report"}


def test_a_check_runs_again_when_a_file_that_it_reads_changes(checked):
    kiln = checked
    assert kiln.repro() == set()
    kiln.dvc("checkout")
    assert kiln.repro() == set()
    kiln.write("banned.txt", "7 6")
    assert "format@s: the file banned.txt changed" in kiln.cli("status")
    assert calls(kiln) == 0
    for change, left in [
        (lambda: None, 6),
        (lambda: kiln.write("lists/b.json", '["1", "2"]'), 4),
        (lambda: (kiln.root / "banned.txt").unlink(), 6),
        (lambda: kiln.write("extra.txt", "0"), 5),
    ]:
        change()
        assert "format@s" in kiln.repro()
        assert (calls(kiln), len(kiln.ws.examples("s"))) == (8, left)
        assert kiln.repro() == set()


def test_a_verdict_is_paid_for_once(checked, tmp_path):
    kiln = checked
    kiln.cli("verify")
    edit(kiln, lambda params: params.update(format={"max_tokens": 99}))
    assert "format@s" in kiln.repro()
    edit(kiln, lambda params: params.update(sources={"renamed": params["sources"]["s"]}))
    kiln.repro()
    assert (calls(kiln), len(kiln.ws.examples("renamed"))) == (0, 7)

    other = teammate(kiln, tmp_path)
    assert other.repro(pull=True) == set()
    other.shell("rm", "-r", ".dvc/cache", "data/formatted")
    other.write("rows.jsonl", pairs(9))
    other.write(".env", "KEY=theirs")
    other.repro(pull=True)
    assert calls(other) == 1
    other.write("banned.txt", "")
    other.repro()
    assert (calls(other), len(other.ws.examples("renamed"))) == (9, 9)


def test_a_teammate_who_lacks_a_checks_file_makes_no_verdicts(checked, tmp_path):
    checked.write(".git/info/exclude", "banned.txt")
    other = teammate(checked, tmp_path)
    assert other.repro(pull=True) == set()
    other.write("rows.jsonl", pairs(18))
    other.repro(ok=False)
    assert "reads banned.txt, which is pinned but is not on this machine" in other.output


def test_one_name_at_two_addresses_is_two_models(kiln, speaker):
    task = {"path": kiln.write("k.jsonl", [{"prompt": "Is it?", "answer": "Yes"}])}

    def scores(**urls):
        models = {name: {"engine": "openai", "served_as": "tiny", "url": url} for name, url in urls.items()}
        kiln.run(CHARS | {"tasks": {"k": task}, "models": models})
        return [kiln.ws.metrics(name, "k")["accuracy"] for name in urls]

    with Speaker({"": "No"}) as wrong:
        assert scores(a=wrong.url) == [0]
        assert scores(b=speaker.url, a=wrong.url) == [1, 0]
        assert scores(b=speaker.url) == [1]
        assert scores(b=speaker.url.replace("127.0.0.1", "localhost")) == [1]
        assert (len(wrong.bodies), len(speaker.bodies)) == (1, 1)


def test_a_failed_experiment_in_a_temporary_folder_keeps_its_samples(kiln, speaker):
    params = hosted(kiln, speaker, pairs(10))
    params["sources"]["s"]["generate"]["max_total_tokens"] = 60
    kiln.params(params)
    kiln.commit()
    kiln.shell("dvc", "exp", "run", "--temp", "generate@s", ok=False)
    assert 0 < len(speaker.bodies) < 10
    params["sources"]["s"]["generate"]["max_total_tokens"] = 6000
    kiln.run(params)
    assert len(speaker.bodies) == 10


def test_the_verdicts_before_a_failure_are_kept(kiln, speaker, monkeypatch):
    monkeypatch.chdir(kiln.root)
    kiln.write("failing.py", CHECK.replace("    return not", "    assert '5' not in row['prompt']\n    return not"))
    params = hosted(kiln, speaker, pairs(8), check={"_target_": "failing.accept"})
    with pytest.raises(KilnError, match=r"row 6: failing\.accept raised"):
        kiln.run(params)
    assert calls(kiln) == 6
    kiln.write("rows.jsonl", pairs(5) + pairs(2, 6))
    kiln.run(params)
    assert calls(kiln) == 2


def test_a_generator_runs_again_when_a_file_that_it_reads_changes(kiln):
    kiln.write("says.py", GENERATOR)
    kiln.write("word.txt", "no")
    task = {"path": kiln.write("k.jsonl", [{"prompt": f"{n}?", "answer": "yes"} for n in range(3)])}
    model = {"tokenizer": {"char": True}, "generator": {"_target_": "says.make"}}
    kiln.params(CHARS | {"tasks": {"k": task}, "models": {"m": model}})
    kiln.repro()
    assert (calls(kiln), kiln.ws.metrics("m", "k")["accuracy"], kiln.repro()) == (3, 0, set())
    edit(kiln, lambda params: params.update(models={"n": model}))
    kiln.repro()
    assert calls(kiln) == 0
    kiln.write("word.txt", "yes")
    kiln.repro()
    assert (calls(kiln), kiln.ws.metrics("n", "k")["accuracy"], kiln.repro()) == (3, 1, set())


@pytest.mark.parametrize("private", [False, True])
def test_a_prediction_is_found_by_its_prompt(kiln, speaker, private):
    rows = [{"prompt": f"Is {n} a number?", "answer": "Yes"} for n in range(12)]
    task, model = {"path": "k.jsonl", "private": private}, {"engine": "openai", "served_as": "tiny"}

    def bought(rows, tasks, models):
        speaker.bodies.clear()
        kiln.write("k.jsonl", rows)
        kiln.params(CHARS | {"tasks": tasks, "models": models, "runtime": {"servers": [speaker.url]}})
        kiln.repro()
        assert kiln.ws.metrics(*models, *tasks)["accuracy"] == 1
        return len(speaker.bodies)

    assert bought(rows, {"k": task}, {"m": model}) == 12
    rows[4] = {"prompt": "Edited?", "answer": "Yes"}
    assert bought(rows, {"k": task}, {"m": model}) == 1
    assert bought(rows[::-1], {"other": task | {"max_new_tokens": 99}}, {"renamed": model}) == 0
    assert bought(rows, {"k": task | {"stop": "!"}}, {"m": model}) == 12
    assert bought(rows, {"k": task}, {"m": model | {"edition": 2}}) == 12


def test_reused_likelihoods_land_on_their_own_items(kiln, tiny):
    rows = [{"prompt": f"{n} and", "choices": ["a", "bb", str(n)], "answer": "bb"} for n in range(6)]
    params = {"tasks": {"k": {"path": "k.jsonl", "score": "choice"}}, "models": {"m": {"path": tiny}}}
    kiln.write("k.jsonl", rows)
    kiln.run(params)
    before = kiln.lines("predictions/m/k/predictions.jsonl")
    kiln.write("k.jsonl", [rows[5], rows[0] | {"choices": ["bb", "a", "0"]}, rows[2]])
    kiln.run(params)
    last, swapped, third = kiln.lines("predictions/m/k/predictions.jsonl")
    assert (last, third) == (before[5], before[2])
    assert swapped["logprobs"] == pytest.approx([before[0]["logprobs"][i] for i in (1, 0, 2)], abs=1e-4)


@pytest.mark.parametrize("place", [0, 1234, 2999])
def test_an_edit_changes_only_the_piece_of_samples_around_it(tmp_path, place):
    lines, stored = [b'{"row": %d}\n' % number for number in range(3000)], []
    for name, content in (("before", lines), ("after", [*lines[:place], b'{"row": "new"}\n', *lines[place:]])):
        (tmp_path / name).mkdir()
        with writing_pieces(tmp_path / name) as out:
            out.writelines(content)
        stored.append(list(tree(tmp_path / name).values()))
        assert b"".join(stored[-1]) == b"".join(content)
    assert sum(piece.count(b"\n") for piece in set(stored[1]) - set(stored[0])) < 200


@pytest.mark.parametrize("settle", ["--ours", "tokenkiln"])
def test_after_a_merge_nothing_that_either_side_pushed_is_computed(kiln, speaker, tiny, tmp_path, settle):
    rows = pairs(40)
    params = hosted(kiln, speaker, rows) | {"teachers": {"t": {"path": tiny, "top_k": 2, "shard_rows": 30}}}
    kiln.params(params)
    kiln.repro()
    other = teammate(kiln, tmp_path)
    for person, own in ((kiln, rows[:19] + pairs(2, 100) + rows[19:]), (other, rows[:22] + pairs(2, 200) + rows[22:])):
        person.write("rows.jsonl", own)
        person.repro(pull=True)
        person.commit()
        person.dvc("push")
    kiln.shell("git", "pull", "--no-rebase", "--squash" if settle == "tokenkiln" else "--no-ff", other.root, ok=False)
    assert "Run `tokenkiln merge`" in kiln.cli("status", ok=False)
    if settle == "tokenkiln":
        assert "merged dvc.lock\nmerged pins.json" in kiln.cli("merge")
    else:
        kiln.shell("git", "checkout", settle, "dvc.lock", "pins.json")
    kiln.commit()

    # A third person has neither side's cache.
    kiln.shell("git", "clone", "-q", ".", tmp_path / "third/clone")
    third = Kiln(tmp_path / "third/clone")
    speaker.bodies.clear()
    assert "logits@t-s" in third.repro(pull=True)
    assert (speaker.bodies, "(0 computed)" in third.output, len(third.ws.examples("s"))) == ([], True, 44)
    assert "0 with faults" in third.cli("verify", "--recompute", 44)


def test_a_student_from_the_side_that_lost_a_merge_is_not_trained_again(kiln, tiny, tmp_path):
    kiln.params(CHARS | {"sources": {"s": kiln.source(pairs(9))}, "pack": {"seq_len": 64}})
    kiln.repro()
    other = teammate(kiln, tmp_path)
    other.env = {}  # with a cache of its own, it would list the trainer's options again
    edit(other, lambda params: params.update(students={"u": {"path": tiny, "args": {"max_steps": 1}}}))
    other.repro(pull=True)
    other.commit()
    other.dvc("push")
    kiln.shell("git", "pull", "--no-rebase", "--no-ff", "--no-commit", other.root)
    kiln.shell("git", "checkout", "HEAD", "dvc.lock", "pins.json")
    assert "train@u" in kiln.repro()
    assert "trained before" in kiln.output
    assert tree(kiln.data / "students/u") == tree(other.data / "students/u")


def test_merge_keeps_both_sides_pins(kiln):
    def commit(**hub):
        kiln.write("pins.json", json.dumps({"hub": {f"model:{name}@main": hub[name] for name in hub}, "files": {}}))
        kiln.commit()

    commit(old="1", dropped="1")
    kiln.shell("git", "branch", "other")
    commit(old="1", dropped="1", mine="2", both="2")
    kiln.shell("git", "checkout", "other")
    commit(old="3", theirs="3", both="3")
    kiln.shell("git", "checkout", "-")
    kiln.shell("git", "merge", "other", ok=False)
    assert "both sides pinned both, at different versions. 2 stays" in kiln.cli("merge")
    pins = json.loads((kiln.root / "pins.json").read_text())["hub"]
    assert {name[6:-5]: pins[name] for name in pins} == {"both": "2", "mine": "2", "old": "3", "theirs": "3"}
    kiln.shell("git", "commit", "--no-edit")


def test_manifests_name_the_versions_that_computed_their_work(kiln, tiny, monkeypatch):
    def versions():
        folders = ("generated/s", "logits/t/s", "predictions/m/k", "students/u")
        return [kiln.json(f"{folder}/manifest.json")["libraries"]["torch"] for folder in folders]

    writer = {"path": tiny, "mode": "raw", "max_new_tokens": 60, "stop": list("aeiou0123456789")}
    params = CHARS | {
        "sources": {"s": kiln.source(pairs(6), generate=writer)},
        "teachers": {"t": {"path": tiny, "top_k": 2}},
        "tasks": {"k": {"path": kiln.write("k.jsonl", pairs(2, 50)), "score": "likelihood"}},
        "models": {"m": {"path": tiny}},
        "students": {"u": {"path": tiny, "args": {"max_steps": 1}}},
    }
    kiln.run(params)
    old = version("torch")
    assert versions() == [old] * 4
    monkeypatch.setattr("tokenkiln.models.versions._installed", lambda: {"torch": "99"})
    kiln.write("k.jsonl", pairs(3, 50))
    shutil.move(kiln.data / "students/u", kiln.data / ".work/resume/retired-students/u")
    kiln.run(params)
    assert versions() == [old, old, f"{old}, 99", old]


def test_answers_on_their_way_outlive_a_job_schedulers_sigterm(kiln, speaker):
    asked = threading.Semaphore(0)
    speaker.before, speaker.delay = lambda body: asked.release(), 3
    params = hosted(kiln, speaker, pairs(9))
    kiln.params(params | {"runtime": params["runtime"] | {"workers": 4}})
    with kiln.start("tokenkiln", "repro", "generate@s") as run:
        assert all(asked.acquire(timeout=60) for _ in range(4))
        processes = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(kiln.root)]
        os.killpg(run.pid, signal.SIGTERM)
        run.wait()
    assert all(has_ended(process.pid) for process in processes)
    speaker.delay = 0
    kiln.run(params)
    assert len(speaker.bodies) == 9
