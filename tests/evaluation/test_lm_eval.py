"""`lm_eval:` tasks and `LmEvalModel`, against lm-eval's own `hf` back end."""

import json
import re
import shutil
from importlib.metadata import version

import numpy as np
import pytest
from support.architectures import build
from support.hub import Hub
from support.kiln import CHARS, SMOL
from support.lm_eval import CHOICE, ROWS, TASKS, WRITE, by_lm_eval, filters, metrics, write_tasks
from support.models import digit_writer, save_sentencepiece, save_tiny, scripted
from support.vllm import Vllm
from transformers import AutoTokenizer

from tokenkiln import KilnError, LmEvalModel
from tokenkiln.evaluation.lm_eval.planning import Catalogue

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{{ '[assistant] ' if add_generation_prompt }}"
)


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Random weights over a byte-level tokenizer with its own template, and a SentencePiece one that adds BOS."""
    root = tmp_path_factory.mktemp("models")
    pieces = AutoTokenizer.from_pretrained(save_sentencepiece(root / "spm"), add_bos_token=True, chat_template=TEMPLATE)
    for name, tokenizer in {
        "bytes": AutoTokenizer.from_pretrained(SMOL["repo"], revision=SMOL["revision"]),
        "pieces": pieces,
    }.items():
        tokenizer.save_pretrained(root / name)
        build(vocab_size=len(tokenizer), max_position_embeddings=400).save_pretrained(root / name)
    return root


def run(kiln, model, name, only=None, params=None, **task):
    tasks = {"k": {"lm_eval": name, "lm_eval_path": "evals"} | task}
    models = {"m": model if isinstance(model, dict) else {"path": model}}
    kiln.run(CHARS | {"tasks": tasks, "models": models} | (params or {}), only)
    return None if only is not None else {record["id"]: record for record in kiln.lines("eval/m/k/records.jsonl")}


def close(value):
    if isinstance(value, list | tuple):
        return [close(each) for each in value]
    return value if isinstance(value, str | bool) else pytest.approx(float(value), rel=1e-4, abs=1e-4)


def figures(results):
    named = {key.removesuffix(",none"): value for key, value in results.items() if "," in key}
    return {key: close(value) for key, value in named.items() if value != "N/A" and key != "perplexity_stderr"}


def assert_same(kiln, records, theirs):
    seen = set()
    for name, samples in theirs["samples"].items():
        for sample in samples:
            record = records[f"{name}/{sample['doc_id']}"]
            seen.add(record["id"])
            for metric in sample["metrics"]:
                key = f"{metric},{sample['filter']}".removesuffix(",none")
                assert record["metrics"][key] == close(sample[metric]), (record["id"], key)
            responses = [each[0] for each in sample["resps"]]
            if isinstance(responses[0], str):
                assert record["prediction"] == responses[0], record["id"]
            else:
                assert record["logprobs"] == close([np.ravel(each)[0] for each in responses]), record["id"]
        ours = kiln.ws.metrics("m", "k")
        expected = figures(theirs["results"][name])
        assert {key: ours.get("subtasks", {name: ours})[name][key] for key in expected} == expected
    assert seen == set(records)


@pytest.mark.parametrize(
    ("tokenizer", "chat"), [("bytes", False), ("bytes", True), ("pieces", False), ("pieces", True)]
)
def test_every_kind_of_request_gives_lm_evals_results(kiln, models, tokenizer, chat):
    write_tasks(kiln, everything={"task": list(TASKS)})
    folder, options = (
        str(models / tokenizer),
        {"num_fewshot": 2, "apply_chat_template": chat, "system_instruction": "Be brief."},
    )
    theirs = by_lm_eval(kiln, folder, "everything", **options)
    records = run(kiln, folder, "everything", fewshot=2, mode="chat" if chat else "auto", system="Be brief.")
    assert_same(kiln, records, theirs)
    assert max(len(prompt.input_ids) for prompt in kiln.ws.prompts("m", "k")) > 401  # a document past the context
    assert len({records[f"write/{i}"]["prediction"] for i in range(6)} | {records["go_on/0"]["prediction"]}) > 1

    ours = by_lm_eval(kiln, LmEvalModel(folder, device="cpu"), "everything", **options)
    for name, samples in theirs["samples"].items():
        for mine, sample in zip(ours["samples"][name], samples, strict=True):
            assert mine["arguments"] == sample["arguments"]
            assert json.loads(json.dumps(mine["resps"])) == close(sample["resps"])


def test_a_group_is_averaged_as_lm_eval_does_and_models_are_paired(kiln, tiny, tmp_path):
    short = {"dataset_kwargs": {"data_files": {"test": "inputs/few.jsonl", "train": "inputs/train.jsonl"}}}
    tasks = {"long": TASKS["choose"], "short": TASKS["choose"] | short}
    mean = [{"metric": name, "weight_by_size": False} for name in ("acc", "acc_norm")]
    write_tasks(kiln, tasks, both={"task": list(tasks), "aggregate_metric_list": mean})
    kiln.write("inputs/few.jsonl", ROWS[:1])
    other = save_tiny(tmp_path / "other", scripted({}))
    task = {"lm_eval": "both", "lm_eval_path": "evals", "metric": "acc_norm"}
    kiln.params(CHARS | {"tasks": {"k": task}, "models": {"m": {"path": tiny}, "o": {"path": other}}})
    kiln.repro()
    theirs = [by_lm_eval(kiln, folder, "both")["results"]["both"] for folder in (tiny, other)]
    ours = kiln.ws.metrics("m", "k")
    assert (ours["acc"], ours["accuracy"], ours["n"]) == (
        close(theirs[0]["acc,none"]),
        close(theirs[0]["acc_norm,none"]),
        7,
    )
    difference = theirs[0]["acc_norm,none"] - theirs[1]["acc_norm,none"]
    assert kiln.ws.compare("m", "o", "k")["difference"] == pytest.approx(difference)
    assert "acc_norm" in (kiln.data / "report/index.html").read_text()
    kiln.cli("verify")

    kiln.write(
        "evals/short.yaml",
        json.dumps({"task": "short", **tasks["short"], **metrics("acc", "acc_norm", "acc_mutual_info", "f1")}),
    )
    kiln.repro()
    assert not re.search("predictions made for [1-9]", kiln.output)
    kiln.write("inputs/few.jsonl", ROWS[1:2])
    assert {"task@k", "score@m"} <= kiln.repro()
    assert "score m: 1 task, predictions made for 1" in kiln.output


def test_a_subset_a_limit_and_another_seed(kiln, tiny):
    write_tasks(kiln, two={"task": ["choose", "write"]})
    records = run(kiln, tiny, "two", subset=5, fewshot=1, seed=7, max_new_tokens=3)
    chosen = {name: [int(key.split("/")[1]) for key in records if key.startswith(name)] for name in ("choose", "write")}
    options = {"num_fewshot": 1, "fewshot_random_seed": 7, "gen_kwargs": {"max_gen_toks": 3}}
    assert len(records) == 5
    assert_same(kiln, records, by_lm_eval(kiln, tiny, "two", samples=chosen, **options))
    assert_same(
        kiln,
        run(kiln, tiny, "documents", limit=3, window=50),
        by_lm_eval(kiln, tiny, "documents", limit=3, max_length=50),
    )
    assert kiln.json("eval/m/k/manifest.json")["headline"]["value"] == close(kiln.ws.metrics("m", "k")["bits_per_byte"])


def test_long_prompts_are_cut_only_when_asked(kiln, tiny, capsys):
    long = {"doc_to_text": "{{text}}"}
    write_tasks(
        kiln, {"a": TASKS["fill_in"] | TASKS["choose"] | long, "b": TASKS["write"] | long}, both={"task": ["a", "b"]}
    )
    with pytest.raises(KilnError, match="too_long: truncate"):
        run(kiln, tiny, "both")
    with pytest.raises(KilnError, match="truncate=True"):
        by_lm_eval(kiln, LmEvalModel(tiny), "both")
    theirs = by_lm_eval(kiln, tiny, "both")
    assert_same(kiln, run(kiln, tiny, "both", too_long="truncate"), theirs)
    assert "lost their start" in capsys.readouterr().err
    ours = by_lm_eval(kiln, LmEvalModel(tiny, truncate=True), "both")
    assert [each["resps"] for each in ours["samples"]["b"]] == [each["resps"] for each in theirs["samples"]["b"]]


def test_repeats_are_sampled_alike_in_a_stage_and_in_the_back_end(kiln, tmp_path):
    vote = [{"name": "vote", "filter": [{"function": "majority_vote"}, {"function": "take_first"}]}]
    drawn = {"generation_kwargs": {"until": ["!"], "do_sample": True, "temperature": 1.0}, "repeats": 5}
    write_tasks(
        kiln, {"draw": WRITE | drawn | metrics("exact_match") | {"doc_to_text": "question", "filter_list": vote}}
    )
    folder = save_tiny(tmp_path / "m", digit_writer())
    run(kiln, folder, "draw")
    texts = [prediction["text"] for prediction in kiln.lines("predictions/m/k/predictions.jsonl")]
    assert (len(texts), set(texts)) == (30, set("123"))
    direct = by_lm_eval(kiln, LmEvalModel(folder), "draw")["samples"]["draw"]
    assert [text for sample in direct for text in sample["resps"][0]] == texts


def test_a_vllm_server_gives_the_same(kiln, tiny):
    write_tasks(kiln, three={"task": ["choose", "write", "documents"]})
    theirs, server = by_lm_eval(kiln, tiny, "three", max_length=100), Vllm(root=tiny)
    try:
        served = {"path": tiny, "engine": "vllm"}
        assert_same(kiln, run(kiln, served, "three", params={"runtime": {"servers": [server.url]}}, window=100), theirs)
        ours = by_lm_eval(kiln, LmEvalModel(tiny, servers=[server.url], window=100), "three")
    finally:
        server.stop()
    assert ours["results"]["documents"]["bits_per_byte,none"] == close(
        theirs["results"]["documents"]["bits_per_byte,none"]
    )


def test_a_template_that_refuses_the_system_prompt_is_named(kiln, tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny, tmp_path / "m")
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    (folder / "chat_template.jinja").write_text(refusal + TEMPLATE.removeprefix("{{ bos_token }}"))
    write_tasks(kiln)
    assert_same(
        kiln,
        run(kiln, str(folder), "choose", mode="chat"),
        by_lm_eval(kiln, str(folder), "choose", apply_chat_template=True),
    )
    assert "refuses the system prompt" in kiln.json("eval/m/k/manifest.json")["warnings"][0]


def test_a_task_that_runs_code_is_refused_before_any_of_it_runs(kiln, tiny):
    write_tasks(kiln, {}, outer={"task": [{"task": "risky"}]})
    kiln.write("evals/risky.yaml", "include: base\ntask: risky\nprocess_results: !function judge.run\n")
    kiln.write(
        "evals/base",
        json.dumps(
            WRITE
            | {"unsafe_code": True, "metric_list": [{"metric": "ran", "aggregation": "mean", "higher_is_better": True}]}
        ),
    )
    kiln.write("evals/judge.py", "open('imported', 'w').close()\ndef run(doc, results):\n    return {'ran': 1}\n")
    with pytest.raises(KilnError, match=r"risky runs code.*allow_code: true"):
        run(kiln, tiny, "outer")
    assert not (kiln.root / "imported").exists()
    run(kiln, tiny, "outer", allow_code=True)
    assert kiln.ws.metrics("m", "k")["subtasks"]["risky"]["ran"] == 1


def test_requests_that_change_between_stages_are_noticed(kiln, tiny):
    write_tasks(kiln, {})
    kiln.write("evals/moving.yaml", "include: base\ntask: moving\ndoc_to_text: !function clock.ask\n")
    kiln.write("evals/base", json.dumps(CHOICE))
    kiln.write("evals/clock.py", "import time\ndef ask(doc):\n    return str(time.time_ns())\n")
    with pytest.raises(KilnError, match="other requests than the model was given"):
        run(kiln, tiny, "moving")


@pytest.mark.parametrize(
    ("name", "task", "model", "message"),
    [
        ("choose", {"path": "x.jsonl"}, {}, "use lm_eval_path"),
        ("choose", {"samples": 4}, {}, "samples: does not apply"),
        ("choose", {"stop": "x"}, {}, "generates nothing"),
        ("choose", {"too_long": "wrong"}, {}, "error or truncate"),
        ("choose", {"lm_eval_path": "evals/choose.yaml"}, {}, "must be a folder"),
        ("choose", {}, {"engine": "openai"}, "scored by likelihood"),
        ("go_on", {}, {"engine": "openai"}, "gen_prefix"),
        ("beams", {}, {}, "num_beams: 4"),
        ("pictures", {}, {}, "only text"),
        ("absent", {}, {}, '"nowhere.jsonl" does not exist'),
    ],
)
def test_what_cannot_be_served_is_refused_by_configure(kiln, tiny, name, task, model, message):
    more = {
        "beams": WRITE | {"generation_kwargs": {"num_beams": 4}},
        "pictures": CHOICE | {"doc_to_image": "image"},
        "absent": CHOICE | {"dataset_kwargs": {"data_files": "nowhere.jsonl"}},
    }
    write_tasks(kiln, TASKS | more)
    with pytest.raises(KilnError, match=message):
        run(kiln, {"path": tiny} | model, name, only="", **task)


def test_faults_in_task_files_are_named(kiln, tiny):
    write_tasks(
        kiln,
        {"typo": CHOICE | {"doc_to_text": "{{qestion}}"}, "write": WRITE | metrics("exact_match") | filters(a="(.)")},
    )
    with pytest.raises(KilnError, match="typo failed with UndefinedError: 'qestion'"):
        run(kiln, tiny, "typo")
    with pytest.raises(KilnError, match='Did you mean "exact_match"'):
        run(kiln, tiny, "write", metric="exactmatch")
    assert not (kiln.data / "tasks/k").exists()
    with pytest.raises(KilnError, match='Did you mean "exact_match,a"'):
        run(kiln, tiny, "write", metric="exact_match,aa")
    with pytest.raises(KilnError, match=r"lower tasks\.k\.fewshot"):
        run(kiln, tiny, "write", fewshot=500)
    kiln.write("evals/gsm8k.yaml", "task: gsm8k\ndoc_to_text: {{ unquoted")
    with pytest.raises(KilnError, match=r"gsm8k\.yaml cannot be read"):
        run(kiln, tiny, "gsm8k")


def test_lm_evals_version_is_pinned(kiln, tiny):
    write_tasks(kiln)
    run(kiln, tiny, "choose", only="")
    pins = kiln.root / "pins.json"
    pins.write_text(pins.read_text().replace('@version": "', '@version": "0.0.'))
    with pytest.raises(KilnError, match="tokenkiln unpin lm-eval"):
        run(kiln, tiny, "choose", only="")
    kiln.cli("unpin", "lm-eval")
    run(kiln, tiny, "choose", only="")


def test_lm_evals_own_tasks_are_found_and_their_data_is_pinned(kiln, tiny, tmp_path):
    def publish(subject):
        row = {
            "activity_label": subject,
            "ctx_a": "A man [title] waits",
            "ctx_b": "he",
            "endings": list("abcd"),
            "label": "1",
        }
        return hub.publish(
            "Rowan/hellaswag", {f"{split}.jsonl": json.dumps(row).encode() for split in ("train", "validation")}
        )

    for name, message in (("helaswag", 'Did you mean "hellaswag"'), ("humaneval", "allow_code")):
        with pytest.raises(KilnError, match=message):
            run(kiln, tiny, name, only="", lm_eval_path=None)
    catalogue = Catalogue("k", version("lm_eval"), None)
    assert (
        len(catalogue.leaves("self_consistency"))
        == len(catalogue.tags["self_consistency"])
        == len(catalogue.folders)
        > 1
    )
    hub = Hub()
    kiln.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_DATASETS_CACHE": str(tmp_path / "sets")}
    try:
        first = publish("Roofing")
        tasks = {"k": {"lm_eval": "hellaswag"}, "g": {"lm_eval": "mixed", "lm_eval_path": "own"}}
        own = {"test_split": "validation", "doc_to_text": "activity_label", "doc_to_target": "ctx_b"}
        nested = {"group": "inner", "dataset_path": "Rowan/hellaswag", "task": [{"task": "in_place", **own}, "tagged"]}
        kiln.write("own/group.yaml", json.dumps({"group": "mixed", "task": ["hellaswag", nested]}))
        kiln.write("own/task.yaml", json.dumps({"task": "in_file", "tag": "tagged", **own}))
        kiln.params(CHARS | {"tasks": tasks})
        kiln.shell("python", "-m", "stages.configure")
        publish("Sailing")
        assert "cannot be pinned" not in kiln.shell("python", "-m", "stages.task", "k", "g")
    finally:
        hub.shutdown()
    assert first in (kiln.root / "pins.json").read_text()
    assert [item["prompt"][:7] for item in kiln.lines("tasks/g/items.jsonl")] == ["Roofing"] * 3
    (item,) = kiln.lines("tasks/k/items.jsonl")
    assert item["asks"] == [
        {"job": 0, "context": "Roofing: A man. waits He", "continuations": [" a", " b", " c", " d"]}
    ]


def test_training_rows_that_quote_a_task_are_removed(kiln):
    question = "Which of these metals is the first to melt in a kiln that is fired with wet wood?"
    write_tasks(kiln)
    kiln.write("inputs/test.jsonl", [ROWS[0] | {"question": question}, ROWS[1]])
    source = kiln.source([{"prompt": question, "answer": "tin"}, {"prompt": "Hi", "answer": "Hello"}])
    kiln.run(CHARS | {"sources": {"s": source}, "tasks": {"k": {"lm_eval": "choose", "lm_eval_path": "evals"}}})
    assert kiln.json("packed/manifest.json")["sources"][0]["dropped"] == {"contaminated": 1}


def test_its_own_tasks_are_listed_once(capsys):
    first = Catalogue("k", version("lm_eval"), None).leaves("hellaswag")
    capsys.readouterr()
    assert Catalogue("k", version("lm_eval"), None).leaves("hellaswag") == first
    assert capsys.readouterr().out == ""
