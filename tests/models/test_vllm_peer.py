"""A real vLLM server beside the local engine, under the real DVC."""

import numpy as np
import psutil
import pytest
from support.kiln import SMOL

from benchmarks import vllm_peer
from tokenkiln.core import hub
from tokenkiln.models.vllm import VllmEngine

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not vllm_peer.PYTHON, reason="TOKENKILN_TEST_VLLM does not name a Python that has vLLM"),
]

# vLLM's own command line. It looks up the version of a package named vllm, and a build for CPUs may have another name.
PROGRAM = """
from importlib import metadata
from unittest import mock
from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    version, own = metadata.version, metadata.packages_distributions()["vllm"][0]
    alias = {} if own == "vllm" else {"vllm": version(own) + "+cpu"}
    with mock.patch.object(metadata, "version", lambda name: alias.get(name) or version(name)):
        main()
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = hub.snapshot("teacher", SMOL["repo"], SMOL["revision"], hub.MODEL_FILES)
    with vllm_peer.server(folder, "float32", tmp_path_factory.mktemp("vllm") / "log") as address:
        yield address


def test_rows_and_predictions_agree_with_the_local_ones(kiln, shared, url):
    sources = {
        "xquad": {"path": shared / "context_qa/xquad.en.json", "format": "context_qa", "limit": 20},
        "alpaca": {"path": shared / "alpaca/alpaca_en_demo.json", "format": "alpaca", "limit": 12},
    }
    engines = {"local": SMOL | {"dtype": "float32"}, "served": SMOL | {"dtype": "float32", "engine": "vllm"}}
    quiz = {"path": "data/sample/quiz.jsonl", "limit": 8}
    kiln.params(
        {
            "tokenizer": SMOL,
            "sources": sources,
            "teachers": {name: entry | {"store_dtype": "float32"} for name, entry in engines.items()},
            "models": engines,
            "tasks": {"say": quiz | {"max_new_tokens": 12, "stop": [" is"]}, "rate": quiz | {"score": "likelihood"}},
            "runtime": {"servers": [url]},
        }
    )
    kiln.real_repro()
    assert "warning: teachers.served" not in kiln.output
    largest = 0
    for source in sources:
        local, served = (kiln.ws.teacher(name, source) for name in engines)
        assert (local.manifest.route, served.manifest.route) == ("forest", "server")
        for ours, theirs in zip(local, served, strict=True):
            largest = max(
                largest, np.abs(ours.logprobs - theirs.logprobs).max(), np.abs(ours.actual - theirs.actual).max()
            )
            assert (ours.ids == theirs.ids).mean() > 0.98  # neighbours closer than the rounding may change places
            assert ours.ids[:, 0].tolist() == theirs.ids[:, 0].tolist()
    print(f"largest difference: {largest:.2g}")
    assert largest < 1e-3
    for task in ("say", "rate"):
        local, served = (kiln.lines(f"predictions/{name}/{task}/predictions.jsonl") for name in engines)
        for ours, theirs in zip(local, served, strict=True):
            np.testing.assert_allclose(ours.pop("logprobs", []), theirs.pop("logprobs", []), atol=1e-3)
            assert ours == theirs
    kiln.cli("verify", "--recompute", "2")


def test_a_judge_gives_the_local_scores_from_one_request_each(kiln, url, monkeypatch):
    score_on, scored = VllmEngine._score_on, []
    monkeypatch.setattr(VllmEngine, "_score_on", lambda *given: scored.extend(given[1]) or score_on(*given))
    rubric = {"prompt": "Is this true? {{ output }} Say Yes or No.", "options": {"No": 0, "Yes": 1, "Q": 9}}
    judges = {"local": SMOL | {"dtype": "float32"}, "served": SMOL | {"dtype": "float32", "engine": "vllm"}}
    rows = [{"text": text} for text in ("Paris is in France.", "Fish can fly to the moon.")]
    checks = {name: {"score": "judge", "judge": entry | rubric, "min_score": 0} for name, entry in judges.items()}
    sources = {name: kiln.source(rows, "text", check=check) for name, check in checks.items()}
    kiln.run({"tokenizer": SMOL, "sources": sources, "runtime": {"servers": [url]}})
    for ours, theirs in zip(*(kiln.lines(f"formatted/{name}/verdicts.jsonl") for name in judges), strict=True):
        assert theirs["probs"] == pytest.approx(ours["probs"], rel=1e-3)
        assert theirs["said"] == ours["said"]
    assert all(len(request.at) > 1 for request in scored)  # only probes


def test_a_thought_goes_on_past_a_stop_string_and_the_short_limit(kiln, url):
    """In this template a thought starts with "The" and ends with a full stop, which is how SmolLM2 starts to answer."""
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ 'The' ~ m.reasoning ~ '.' if m.reasoning }}{{ m.content }}"
        "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    local = SMOL | {"dtype": "float32", "tokenizer": SMOL | {"chat_template": kiln.write("t.jinja", template)}}
    rows = kiln.write("k.jsonl", [{"prompt": "What is the capital of France?", "answer": "Paris"}])
    tasks = {"stop": {"path": rows, "stop": [" is"]}, "limit": {"path": rows, "max_plain_tokens": 3}}
    models = {"local": local, "served": local | {"engine": "vllm"}}
    kiln.run({"tokenizer": SMOL, "models": models, "tasks": tasks, "runtime": {"servers": [url]}})
    for task in tasks:
        (ours,), (theirs,) = (kiln.lines(f"predictions/{name}/{task}/predictions.jsonl") for name in models)
        assert ours == theirs
        assert ours["reasoning"] == "capital of France is Paris"


def test_too_many_entries_are_refused_with_the_flag(kiln, url):
    source = {"path": "data/sample/instructions.jsonl", "format": "alpaca"}
    teacher = SMOL | {"engine": "vllm", "top_k": 200}
    kiln.params(
        {"tokenizer": SMOL, "sources": {"s": source}, "teachers": {"t": teacher}, "runtime": {"servers": [url]}}
    )
    assert "--max-logprobs 200" in kiln.shell("dvc", "repro", "logits", ok=False)


def vllm_processes(kiln):
    """Those that run in the workspace, which is where the pipeline starts its server."""
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(kiln.root)]


def test_the_run_starts_one_server_for_all_of_a_models_work_and_stops_it(kiln):
    local = SMOL | {"dtype": "float32"}
    served = local | {"engine": "vllm"}
    sources = {
        "instructions": {"path": "data/sample/instructions.jsonl", "format": "alpaca"},
        "chats": {"path": "data/sample/chats.jsonl", "format": "messages"},
    }
    quiz = {"path": "data/sample/quiz.jsonl", "max_new_tokens": 12}
    program = kiln.root / kiln.write("bin/vllm", f"#!{vllm_peer.PYTHON}{PROGRAM}")
    program.chmod(0o755)
    kiln.params(
        {
            "tokenizer": SMOL,
            "sources": sources,
            "teachers": {"local": local, "served": served},
            "models": {"served": served, "local": local},
            "tasks": {"say": quiz, "again": quiz | {"limit": 4}},
            "runtime": {"vllm": program, "vllm_args": "--enforce-eager --max-model-len 2048"},
        }
    )
    kiln.env = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    kiln.real_repro()
    assert (kiln.output.count("starting vLLM"), vllm_processes(kiln)) == (1, [])
    for source in sources:
        for ours, theirs in zip(*(kiln.ws.teacher(name, source) for name in ("local", "served")), strict=True):
            np.testing.assert_allclose(ours.actual, theirs.actual, atol=1e-3)
    assert kiln.lines("predictions/served/say/predictions.jsonl") == kiln.lines(
        "predictions/local/say/predictions.jsonl"
    )
