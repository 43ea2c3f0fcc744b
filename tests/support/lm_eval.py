"""Task files for lm-eval over local rows, and lm-eval's own results on them."""

import json
from contextlib import chdir
from unittest import mock

import lm_eval
from lm_eval.tasks import TaskManager

WORDS = ["tin", "iron oxide", "a lead pipe", "zinc", "<|endoftext|> gold", "sea salt", "Öl"]
ROWS = [
    {
        "question": f"Which is number {i}{' please' * (i % 3)}?",
        "choices": [WORDS[(i + j) % 7] for j in range(3)],
        "label": i % 3,
        "text": " ".join(WORDS[(i * j) % 7] for j in range(3 + 40 * i)),
    }
    for i in range(12)
]
DATA = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "inputs/test.jsonl", "train": "inputs/train.jsonl"}},
    "test_split": "test",
    "fewshot_split": "train",
}
ASKED = {"doc_to_text": "Q: {{question}}\nA:", "doc_to_target": "{{choices[label]}}"}


def metrics(*names):
    return {"metric_list": [{"metric": name} for name in names]}


def filters(**patterns):
    steps = {
        name: [{"function": "regex", "regex_pattern": text}, {"function": "take_first"}]
        for name, text in patterns.items()
    }
    return {"filter_list": [{"name": name, "filter": each} for name, each in steps.items()]}


CHOICE = DATA | ASKED | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
WRITE = DATA | ASKED | {"output_type": "generate_until", "generation_kwargs": {"until": ["\n", "e"], "max_gen_toks": 6}}
TASKS = {
    "choose": CHOICE | metrics("acc", "acc_norm", "acc_mutual_info") | {"description": "Pick one.\n"},
    "fill_in": CHOICE | metrics("acc") | {"doc_to_text": "label", "doc_to_target": "question"},
    "last_word": DATA
    | ASKED
    | metrics("perplexity", "acc")
    | {"output_type": "loglikelihood", "doc_to_text": "{{question}} "},
    "write": WRITE | metrics("exact_match") | filters(whole="(.*)", letter="([a-z])"),
    "go_on": WRITE | metrics("exact_match") | {"gen_prefix": "It is", "repeats": 2},
    "documents": DATA
    | metrics("word_perplexity", "byte_perplexity", "bits_per_byte")
    | {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0},
}


def write_tasks(kiln, tasks=TASKS, **groups):
    kiln.write("inputs/test.jsonl", ROWS[:6])
    kiln.write("inputs/train.jsonl", ROWS[6:])
    for name, settings in tasks.items():
        kiln.write(f"evals/{name}.yaml", json.dumps({"task": name, **settings}))
    for name, settings in groups.items():
        kiln.write(f"evals/{name}.yaml", json.dumps({"group": name, **settings}))


def by_lm_eval(kiln, model, name, **options):
    if isinstance(model, str):
        from lm_eval.models.huggingface import HFLM

        model = HFLM(model, device="cpu", dtype="float32", max_length=options.pop("max_length", None))
    manager = TaskManager(include_path=str(kiln.root / "evals"), include_defaults=False)
    with chdir(kiln.root), mock.patch("lm_eval.evaluator.add_env_info"):  # which takes a second to run `pip list`
        return lm_eval.simple_evaluate(model, tasks=[name], task_manager=manager, bootstrap_iters=2, **options)
