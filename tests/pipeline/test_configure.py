import dataclasses
import json
import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support.kiln import CHARS, REPO, pairs, tree

from tokenkiln import KilnError
from tokenkiln.core.context import RuntimeConfig
from tokenkiln.pipeline.configure import plan_run
from tokenkiln.pipeline.params import load_params
from tokenkiln.preparation.config import FormatConfig, PackConfig

BASE = "tokenizer: {char: true}\ntemplate: raw\n"
SOURCE = BASE + "sources: {mine: {path: data/sample/chats.jsonl, format: messages%s}}"
TASK = BASE + "tasks: {quiz: {path: data/sample/quiz.jsonl%s}}"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (BASE + "pack: {sed: 3}", 'pack.sed: unknown key. Did you mean "seed"'),
        (BASE + "sourcs: {}", 'sourcs: unknown key. Did you mean "sources"'),
        (BASE + "pack: {strategy: bestfit}", 'pack.strategy: .* Did you mean "best_fit"'),
        (BASE + "pack: {seq_len: 0}", "pack.seq_len: must be at least 2"),
        (BASE + "pack: {seq_len: true}", "pack.seq_len: must be a whole number"),
        (BASE + "pack: {val_fraction: .nan}", "pack.val_fraction: must be"),
        (BASE + "pack: {shuffle: no}", "pack.shuffle: must be true or false, but is 'no'"),
        (BASE + "pack: {seed: '${format.max_tokens}'}", "expanded only in conf/"),
        (BASE + "pack: 3", "pack"),
        (BASE + "pack: {seed: 1, seed: 2}", "not valid YAML"),
        (BASE + "sources:", r"sources: \{\}"),
        (BASE + "sources: {2024: {path: x, format: text}}", 'sources.2024: .* Did you mean "source_2024"'),
        (BASE + "sources: {My-Data: {path: x, format: text}}", 'Did you mean "my_data"'),
        (BASE + "sources: {mine: {path: x.jsonl}}", "sources.mine.format: this key is required"),
        (BASE + "sources: {mine: {format: text}}", "sources.mine: set exactly one of repo, path"),
        (
            BASE + "sources: {mine: {path: data/sample/chat.jsonl, format: text}}",
            'sources.mine.path: .* Did you mean "chats.jsonl"',
        ),
        (SOURCE.replace("messages", "mesages") % "", 'sources.mine.format: .* Did you mean "messages"'),
        (SOURCE % ", fields: {mesages: m}", 'sources.mine.fields: .* Did you mean "messages"'),
        (SOURCE % ", weight: 2, tokens: 5", "weight or tokens, not both"),
        (SOURCE % ", cut: words", "sources.mine.cut: applies only to format continuation"),
        (SOURCE % ", encoding: utf-61", 'sources.mine.encoding: .* Did you mean "utf-16"'),
        (SOURCE % ", split: test", "split applies to Hub data sets"),
        (SOURCE.replace("raw", "chat") % "", "no chat template"),
        ("template: alpacca", 'template: .* Did you mean "alpaca"'),
        ("tokenizer: {tiktoken: gpt-2}", 'tokenizer.tiktoken: .* Did you mean "gpt2"'),
        (TASK % ", preset: gsm8", 'tasks.quiz.preset: .* Did you mean "gsm8k"'),
        (TASK % ", score: exactmatch", 'Did you mean "exact_match"'),
        (TASK % ", extract: '('", "tasks.quiz.extract: .* not a regular expression"),
        (TASK % ", prompt: '{{ a'", "tasks.quiz.prompt: not a valid Jinja template"),
        (BASE + "models: {a: {path: m}}\nstudents: {a: {path: m}}", "students.a: a model has this name"),
        (BASE + "teachers: {big: {path: m}}\nstudents: {a: {path: m, teacher: bog}}", 'Did you mean "big"'),
        (
            BASE + "students: {a: {path: m, args: {max_step: 1}}}",
            'students.a.args.max_step: .* Did you mean "max_steps"',
        ),
        (BASE + "students: {a: {path: m, args: {hub_token: x}}}", "students.a.args.hub_token: .* secrets"),
        (BASE + "models: {a: {path: m, tokenizer: {chr: true}}}", 'models.a.tokenizer.chr: .* Did you mean "char"'),
        (BASE + "tasks: {k: {synthetic: {n: '4'}}}", "tasks.k.synthetic.n: must be a whole number"),
        (BASE + "runtime: {device: cude}", 'runtime.device: .* Did you mean "cuda"'),
    ],
)
def test_a_mistake_names_its_key_and_the_fix(kiln, params, message):
    kiln.params(params)
    with pytest.raises(KilnError, match=message):
        plan_run(kiln.root)


@pytest.mark.parametrize(
    "place", ["tasks.k.synthetic", "tasks.k.fewshot_from", "tasks.k.fewshot_from.synthetic", "sources.s.synthetic"]
)
def test_an_unknown_key_is_refused_at_any_depth(kiln, place):
    params = {"sed": 1}
    for key in reversed(place.split(".")):
        params = {key: params}
    params.get("sources", {}).get("s", {})["format"] = "text"
    kiln.params(params)
    with pytest.raises(KilnError, match=f"{place}.sed: unknown key"):
        plan_run(kiln.root)


def test_the_stage_reports_a_mistake_without_a_traceback(kiln):
    kiln.params(BASE + "pack: {sed: 3}")
    assert kiln.stage("configure", ok=False) == 'error: pack.sed: unknown key. Did you mean "seed"?\n'


def test_params_are_yaml_1_2_and_their_text_stays_text(kiln):
    stop = r"[no, '${oc.env:HOME}', '\${x}', '???', 2021-03-04]"
    params = kiln.run(TASK % f", mode: RAW, stop: {stop}" + "\npack: {seed: 010, seq_len: 1e3}", "").params
    assert params.tasks["quiz"].stop == ["no", "${oc.env:HOME}", r"\${x}", "???", "2021-03-04"]
    assert (params.pack.seed, params.pack.seq_len, params.tasks["quiz"].mode) == (10, 1000, "raw")


def test_conf_may_interpolate_params(kiln):
    conf = kiln.root / "conf/config.yaml"
    conf.write_text(conf.read_text().replace("max_tokens: 2048", "max_tokens: ${pack.seq_len}"))
    assert kiln.run(BASE + "pack: {seq_len: 77}", "").params.format.max_tokens == 77


def test_conf_repeats_the_schemas_defaults():
    conf = YAML(typ="safe").load(REPO / "conf/config.yaml")
    for group, kind in {"format": FormatConfig, "pack": PackConfig, "runtime": RuntimeConfig}.items():
        assert conf[group].items() <= dataclasses.asdict(kind()).items()


def test_plans_hold_no_location_or_runtime(kiln, tiny, tmp_path):
    def plans(path, runtime):
        source = {"path": path, "format": "prompt_answer"}
        kiln.run(CHARS | {"sources": {"s": source}, "teachers": {"t": {"path": tiny}}, "runtime": runtime}, "")
        return tree(kiln.data / "plans")

    first = plans(kiln.write("rows.jsonl", pairs(3)), {})
    (kiln.root / "rows.jsonl").rename(tmp_path / "rows.jsonl")
    assert plans(str(tmp_path / "rows.jsonl"), {"device": "cpu", "workers": 3}) == first
    assert not any(str(tmp_path.parent).encode() in content for content in first.values())


def test_editing_a_script_changes_the_plans_of_its_stage_alone(kiln, tiny):
    params = CHARS | {"sources": {"s": kiln.source(pairs(3))}, "teachers": {"t": {"path": tiny}}}
    before = kiln.run(params, "").plan_files()
    for stage in ("pack", "logits"):
        kiln.write(f"stages/{stage}.py", (kiln.root / f"stages/{stage}.py").read_text() + "print(1)\n")
    assert [path for path, plan in kiln.run(params, "").plan_files().items() if plan != before[path]] == [
        "data/plans/pack.json",
        "data/plans/logits/t-s.json",
    ]


def test_a_workspace_from_before_a_stage_existed_is_still_planned(kiln):
    (kiln.root / "stages/train.py").unlink()
    (kiln.root / "stages/report.py").unlink()
    assert "data/plans/pack.json" in kiln.run(CHARS, "").plan_files()


@pytest.mark.parametrize("path", ["all", "all/*.jsonl", "copy.jsonl"])
def test_a_source_may_not_read_a_private_tasks_file(kiln, path):
    kiln.write("all/train.jsonl", pairs(3))
    kiln.write("copy.jsonl", pairs(2, 50))
    task = {"path": kiln.write("all/test.jsonl", pairs(2, 50)), "private": True}
    with pytest.raises(KilnError, match=r"sources.s: it reads (test|copy).jsonl, which holds the private tasks.k"):
        kiln.run(CHARS | {"sources": {"s": {"path": path, "format": "prompt_answer"}}, "tasks": {"k": task}}, "")


def test_a_pinned_file_may_be_absent_until_a_stage_needs_it(kiln):
    params = CHARS | {"sources": {"s": kiln.source(pairs(3))}}
    before = kiln.run(params, "").plan_files()
    (kiln.root / "rows.jsonl").unlink()
    assert kiln.run(params, "").plan_files() == before
    with pytest.raises(KilnError, match="pinned but is not on this machine"):
        kiln.run(params, "download")


def test_a_file_edited_after_configure_is_refused(kiln):
    kiln.run(CHARS | {"sources": {"s": kiln.source(pairs(3))}}, "")
    kiln.write("rows.jsonl", pairs(3, start=1))
    assert "changed during the run" in kiln.stage("download", "s", ok=False)
    assert not (kiln.data / "raw/s").exists()


def test_removed_names_are_pruned_but_a_users_folder_is_not(kiln, tiny):
    source = kiln.source(pairs(3))
    kiln.write("data/raw/mine/notes.txt", "keep me")
    kiln.run(CHARS | {"sources": {"a": source, "b": source}, "teachers": {"t": {"path": tiny}, "u": {"path": tiny}}})
    kiln.run(CHARS | {"sources": {"a": source}, "teachers": {"t": {"path": tiny}}}, "")
    folders = {
        str(path.relative_to(kiln.data))
        for top in ("raw", "logits")
        for path in (kiln.data / top).rglob("*")
        if path.is_dir()
    }
    assert folders == {"raw/a", "raw/mine", "logits/t", "logits/t/a"}


def test_overrides_run_one_stage_into_scratch(kiln):
    kiln.run(CHARS | {"sources": {"s": kiln.source(pairs(30))}})
    before = tree(kiln.data / "packed") | tree(kiln.data / "plans")
    kiln.stage("pack", "pack.seq_len=64")
    assert kiln.json("scratch/packed/manifest.json")["seq_len"] == 64
    assert tree(kiln.data / "packed") | tree(kiln.data / "plans") == before
    assert "freed" in kiln.cli("clean")
    assert not (kiln.data / "scratch").exists()


@pytest.mark.slow
def test_light_stages_never_import_torch(kiln):
    kiln.run(CHARS | {"sources": {"s": kiln.source(pairs(3))}})
    for stage in (["configure"], ["format", "s"], ["pack"]):
        command = [sys.executable, "-X", "importtime", "-m", f"stages.{stage[0]}", *stage[1:]]
        imports = subprocess.run(command, cwd=kiln.root, capture_output=True, text=True, check=True).stderr
        assert re.search(r"\| +tokenkiln", imports)
        assert not re.search(r"\| +(torch|transformers)$", imports, re.MULTILINE)


def test_a_hub_preset_takes_its_examples_from_the_train_split(kiln):
    plan = kiln.run(CHARS | {"tasks": {"k": {"preset": "gsm8k", "revision": "a" * 40}}}, "").plans["task", "k"]
    assert [(rows.origin.repo, rows.reading.name, rows.reading.split) for rows in (plan.rows, plan.shots)] == [
        ("openai/gsm8k", "main", "test"),
        ("openai/gsm8k", "main", "train"),
    ]
    assert json.loads((kiln.root / "pins.json").read_text())["hub"] == {}


def test_all_mistakes_are_reported_at_once(kiln, tiny):
    kiln.write("other/tokenizer.json", Path(tiny, "tokenizer.json").read_text().replace('"a":', '"é":'))
    for name in ("config.json", "model.safetensors", "tokenizer_config.json"):
        shutil.copy(Path(tiny, name), kiln.root / "other")
    kiln.params(
        BASE + "pack: {sed: 3, seq_len: 0, shufle: true}\nmodels:\nnotes: mine\n"
        "sources: {a: {path: data/sample/chats.jsonl, formt: messages}, b: {path: gone.jsonl, format: text}, "
        "c: {path: data/sample/chats.jsonl, format: messages}, D: {}}\n"
        "teachers: {t: {path: other, sources: [a, c], mode: train}, u: {path: other, top_k: many}}\n"
        "tasks: {k: {path: data/sample/quiz.jsonl, stop: [1, 2]}, l: {preset: gsm9k}}\n"
    )
    kiln.env = {"TOKENKILN_DEVICE": "gpu"}
    first, *lines = kiln.stage("configure", ok=False).splitlines()
    assert sorted(line.split(":")[0].removeprefix("- ") for line in lines) == [
        *("TOKENKILN_DEVICE", "models", "notes", "pack.sed", "pack.seq_len", "pack.shufle", "sources.D"),
        *("sources.a.formt", "sources.b.path", "tasks.k.stop[0]", "tasks.k.stop[1]", "tasks.l.preset"),
        *("teachers.t", "teachers.u.top_k"),
    ]
    assert first == "error: the settings have 14 mistakes:"
    assert "its tokenizer is not the data's" in next(line for line in lines if "teachers.t" in line)
    assert not (kiln.data / "plans").exists()


def test_users_keep_their_own_keys_under_user(kiln):
    kiln.params(BASE)
    before = plan_run(kiln.root).plan_files()
    kiln.params(BASE + "user: {rate: 0.1, token: abc, deep: [{x: '${y}'}]}")
    assert plan_run(kiln.root).plan_files() == before
    kiln.params(BASE + "rate: 0.1")
    assert "under user" in kiln.stage("configure", ok=False)


def test_debug_shows_the_cause(kiln):
    kiln.params("a: [")
    kiln.env = {"TOKENKILN_DEBUG": "1"}
    with pytest.raises(KilnError) as caught:
        kiln.stage("configure")
    assert "ParserError" in "".join(traceback.format_exception(caught.value))


def test_examples_are_read_as_the_task_is(kiln):
    layout = {"encoding": "cp1252", "delimiter": "|"}
    shots = {"a": {"path": "b.CSV"}, "b": {"path": "b.csv", "delimiter": ";"}, "c": {"path": "b.jsonl"}}
    kiln.params({"tasks": {name: {"path": "a.csv", "fewshot_from": own} | layout for name, own in shots.items()}})
    found = [
        (task.fewshot_from.encoding, task.fewshot_from.delimiter) for task in load_params(kiln.root).tasks.values()
    ]
    assert found == [("cp1252", "|"), ("cp1252", ";"), ("utf-8", None)]


def test_a_wrong_name_is_not_hidden_by_another_mistake_in_its_entry(kiln, tiny):
    params = CHARS | {
        "sources": {"good": kiln.source(pairs(2), "mesages", wieght=2)},
        "teachers": {"t": {"path": tiny, "top_k": "lots", "sources": ["god"]}},
        "students": {"s": {"path": tiny, "teacher": "othr", "args": {"learning_rat": 1}}},
    }
    with pytest.raises(KilnError, match="have 6 mistakes") as raised:
        kiln.run(params)
    assert 'there is no "othr". Choose from: t.' in str(raised.value)
