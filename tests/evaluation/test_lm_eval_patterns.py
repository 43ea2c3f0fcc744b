"""The patterns in a user's own lm-eval task file are limited, and its Python functions are not."""

import pytest
from support.hosted import STAGES, Provider, completion, entry
from support.lm_eval import TASKS, write_tasks

from tokenkiln import KilnError
from tokenkiln.core import limits

pytestmark = pytest.mark.slow
ENDLESS = "(?:.?){40}(?:|){40}!!!"


@pytest.fixture
def score(kiln, monkeypatch):
    server = Provider(lambda _: completion("salt and zinc"))
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.2)

    def run(change):
        write_tasks(kiln, {"mine": TASKS["write"] | change})
        kiln.write("evals/own.py", SLOW)
        file = kiln.root / "evals/mine.yaml"
        file.write_text(file.read_text().replace('"SLOW"', "!function own.slow"))
        tasks = {"k": {"lm_eval": "mine", "lm_eval_path": "evals", "limit": 1, "allow_code": True}}
        kiln.run({"tokenizer": {"char": True}, "tasks": tasks, "models": {"m": entry(server)}}, STAGES)

    yield run
    server.stop()


SLOW = """
import time

def slow(responses, documents):
    end = time.thread_time() + 0.4
    while time.thread_time() < end:
        sum(range(10_000))
    return responses
"""


def ignoring(pattern):
    return {"metric_list": [{"metric": "exact_match", "regexes_to_ignore": [pattern]}]}


def after_a_function(pattern):
    steps = [{"function": "custom", "filter_fn": "SLOW"}, {"function": "regex", "regex_pattern": pattern}]
    return {"filter_list": [{"name": "both", "filter": [*steps, {"function": "take_first"}]}]}


@pytest.mark.parametrize(
    ("change", "key"), [(ignoring(ENDLESS), "regexes_to_ignore"), (after_a_function(ENDLESS), "filter_list")]
)
def test_an_endless_pattern_is_stopped(score, change, key):
    with pytest.raises(KilnError, match=f"tasks.k.lm_eval_path: a task's {key}: it takes more"):
        score(change)


def test_ordinary_patterns_and_slow_functions_run(kiln, score):
    score(ignoring(".*") | after_a_function("(.*)"))
    assert kiln.ws.metrics("m", "k")["exact_match,both"] == 1
