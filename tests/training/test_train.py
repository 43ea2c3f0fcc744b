import json
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel
from support.architectures import build
from support.faults import forked_trainers
from support.kiln import chat, pairs, tree
from support.models import load, save_tiny
from support.training import prepare
from transformers import AutoTokenizer

from tokenkiln import DistillationTrainer, KilnError
from tokenkiln.cli.verify import verify_workspace

pytestmark = pytest.mark.slow


def students(kiln, tiny, folder, **entries):
    path = save_tiny(folder, build(seed=1, initializer_range=0.05))
    entries = {name: {"path": path, "teacher": "t", "rows_per_step": 1} | entry for name, entry in entries.items()}
    tasks = {"k": {"path": kiln.write("k.jsonl", pairs(3, 500)), "max_new_tokens": 12}}
    prepare(kiln, tiny, {"val_fraction": 0.3, "seq_len": 40}, students=entries, tasks=tasks)
    return {name: kiln.json(f"students/{name}/metrics.json") for name in entries}


def test_students_learn_what_their_loss_asks_for(kiln, tiny, tmp_path):
    args = {"max_steps": 40, "learning_rate": 0.01}
    made = students(
        kiln,
        tiny,
        tmp_path / "m",
        none={"args": {"max_steps": 0}},
        tuned={"rows_per_step": 2, "alpha": 0, "args": args},
        distilled={"rows_per_step": 2, "alpha": 1, "args": args},
    )
    assert made["tuned"]["val_loss"] < min(made["none"]["val_loss"], made["distilled"]["val_loss"])
    assert made["distilled"]["val_kl"] < min(made["none"]["val_kl"], made["tuned"]["val_kl"])
    assert all(kiln.ws.metrics(name, "k")["n"] == 3 for name in made)
    folder = kiln.data / "students/tuned/model"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    asked = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": pairs(1, 500)[0]["prompt"]}]
    )
    assert asked["input_ids"] == kiln.ws.prompts("tuned", "k")[0].input_ids.tolist()
    held_out = kiln.ws.dataset("val")
    assert load(folder)(**held_out.collate(list(held_out))).loss.item() == pytest.approx(
        made["tuned"]["val_loss"], abs=1e-4
    )
    first_step = float((kiln.data / "students/tuned/loss.csv").read_text().splitlines()[1].split(",")[1])
    assert first_step == pytest.approx(made["none"]["val_loss"], rel=0.1)  # a mean, whatever the accumulation


def test_training_resumes_to_the_same_weights(kiln, tiny, tmp_path, monkeypatch, capsys):
    entry, weights = (
        {"args": {"max_steps": 9, "save_steps": 3, "learning_rate": 0.01}},
        kiln.data / "students/s/model/model.safetensors",
    )
    students(kiln, tiny, tmp_path / "m", s=entry)
    whole, step = weights.read_bytes(), DistillationTrainer.training_step

    def interrupted(self, *arguments):
        if self.state.global_step == 7:
            raise KeyboardInterrupt
        return step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DistillationTrainer, "training_step", interrupted)
        students(kiln, tiny, tmp_path / "m", s=entry)
    (next(kiln.data.glob(".work/resume/train-*")) / "checkpoint-8").mkdir()  # as if killed while saving
    students(kiln, tiny, tmp_path / "m", s=entry)
    assert "resuming from checkpoint-6" in capsys.readouterr().out
    assert weights.read_bytes() == whole
    assert len((kiln.data / "students/s/loss.csv").read_text().splitlines()) == 10


def column(kiln, name, file):
    return [float(line.split(",")[1]) for line in (kiln.data / f"students/{name}/{file}.csv").read_text().split()[1:]]


def test_curves_start_at_the_untrained_student_and_end_at_the_metrics(kiln, tiny, tmp_path):
    trained = {"divergence": "reverse", "alpha": 1, "args": {"max_steps": 10, "learning_rate": 0.01}}
    made = students(kiln, tiny, tmp_path / "m", none={"args": {"max_steps": 0}}, u=trained)
    for name in ("val_loss", "val_kl"):
        curve = column(kiln, "u", name)
        assert (len(curve), curve[0], curve[-1]) == pytest.approx((5, made["none"][name], made["u"][name]))
    assert made["u"]["val_kl"] < made["none"]["val_kl"]
    kiln.stage("report")
    assert "val_kl: KL from the teacher" in (kiln.data / "report/index.html").read_text()


def held_out_loss(kiln, model):
    held_out = kiln.ws.dataset("val")
    return pytest.approx(model(**held_out.collate(list(held_out))).loss.item(), abs=1e-4)


def test_an_adapter_is_a_model_a_teacher_and_a_start(kiln, tiny, tmp_path):
    entry = {"lora": {"r": 4}, "args": {"max_steps": 10, "learning_rate": 0.01}}
    made = students(kiln, tiny, tmp_path / "m", none={"args": {"max_steps": 0}}, u=entry)
    first, loss = tree(kiln.data / "students/u"), made["u"]["val_loss"]
    assert loss < made["none"]["val_loss"] - 0.01
    assert "model/model.safetensors" not in first
    assert held_out_loss(kiln, PeftModel.from_pretrained(load(tmp_path / "m"), kiln.data / "students/u/model")) == loss
    kiln.cli("export", "merged", "--student", "u")
    assert held_out_loss(kiln, load(kiln.root / "merged")) == loss
    assert not list(kiln.root.glob("merged/adapter*"))
    kiln.stage("train", "u")
    assert tree(kiln.data / "students/u") == first

    shutil.copytree(kiln.data / "students/u/model", kiln.root / "adapter")
    params, start = json.loads((kiln.root / "params.yaml").read_text()), {"path": "adapter", "teacher": "t"}
    own = kiln.lines("predictions/u/k/predictions.jsonl")
    params["teachers"] = {
        "t": {"path": "adapter", "store_dtype": "float32"},
        "h": {"path": "adapter", "dtype": "bfloat16"},
    }
    params["models"] = {"m": {"path": "adapter", "mode": "train"}}
    params["students"] = {
        name: start | {"args": {"max_steps": 2}} | more for name, more in [("a", {}), ("b", {"lora": {}})]
    }
    kiln.run(params)
    assert kiln.lines("predictions/m/k/predictions.jsonl") == own
    assert kiln.ws.teacher("h", "a").manifest.loss == pytest.approx(kiln.ws.teacher("t", "a").manifest.loss, abs=0.01)
    for name in "ab":
        assert (column(kiln, name, "val_loss")[0], column(kiln, name, "val_kl")[0]) == pytest.approx(
            (loss, 0), abs=1e-4
        )
    assert verify_workspace(kiln.root, 2)

    shards = set(tree(kiln.data / "logits/t/a"))
    save_tiny(tmp_path / "m", build(seed=2))
    assert "other weights than params.yaml names" in kiln.cli(
        "export", "stale", "--student", "b", "--allow-outdated", ok=False
    )
    plans = kiln.run(params, "logits").plans
    assert set(tree(kiln.data / "logits/t/a")) & shards == {"manifest.json", "examples.bin"}
    shutil.rmtree(kiln.root / "adapter")
    shutil.rmtree(tmp_path / "m")
    assert kiln.run(params, "").plans == plans  # as for a teammate


@pytest.mark.parametrize("lora", [None, {"r": 8}])
@pytest.mark.parametrize("tied", [True, False])
def test_a_base_model_learns_new_tokens_and_stops_outside_tokenkiln(kiln, tmp_path, capsys, lora, tied):
    path = save_tiny(tmp_path / "m", build(initializer_range=0.1, tie_word_embeddings=tied))
    source = kiln.source([{"messages": chat(f"{i}?", "ok")} for i in range(30)], "messages")
    student = {"path": path, "lora": lora, "rows_per_step": 1, "args": {"max_steps": 40, "learning_rate": 0.02}}
    params = {"template": "chatml", "sources": {"s": source}, "pack": {"seq_len": 96, "val_fraction": 0}}
    task = {"path": kiln.write("k.jsonl", [{"prompt": "77?", "answer": "ok"}])}
    params |= {"tokenizer": {"path": path}, "students": {"u": student}}
    kiln.run(params | {"tasks": {"k": task}})
    assert "added <|im_end|> and <|im_start|>" in capsys.readouterr().out
    assert kiln.ws.metrics("u", "k")["accuracy"] == 1
    kiln.cli("export", "out", "--student", "u")
    tokenizer = AutoTokenizer.from_pretrained(kiln.root / "out")
    asked = tokenizer.apply_chat_template(chat("77?"), add_generation_prompt=True, return_tensors="pt")
    output = load(kiln.root / "out").generate(**asked, max_new_tokens=20)[0, asked.input_ids.shape[1] :]
    assert tokenizer.decode(output) == "ok<|im_end|>"
    with pytest.raises(KilnError, match=r"which its tokenizer lacks.*add_special_tokens: \[\]"):
        kiln.run(params | {"teachers": {"t": {"path": path}}})


@pytest.mark.parametrize(
    "lora",
    [{"target_modules": ["q_proj", name]} for name in ("lm_head", "embed_tokens")] + [{"modules_to_save": ["lm_head"]}],
)
def test_an_adapter_on_one_of_two_tied_layers_is_merged_into_that_one(kiln, tiny, tmp_path, lora):
    path = save_tiny(tmp_path / "tied", build(tie_word_embeddings=True))
    entry = {"path": path, "lora": lora, "args": {"max_steps": 5, "learning_rate": 0.03}}
    made = students(kiln, tiny, tmp_path / "m", u=entry)
    kiln.cli("export", "out", "--student", "u")
    assert held_out_loss(kiln, load(kiln.root / "out")) == made["u"]["val_loss"]


@pytest.mark.parametrize(("worst_wins", "kept"), [(False, 2), (True, 1)])
def test_the_best_checkpoint_may_be_the_last_and_changes_no_curve(kiln, tiny, tmp_path, worst_wins, kept):
    args = {"max_steps": 8, "eval_steps": 4, "save_steps": 4, "learning_rate": 0.003}
    args |= {"load_best_model_at_end": True, "greater_is_better": worst_wins}
    made = students(kiln, tiny, tmp_path / "m", u={"alpha": 0, "args": args})
    curve = column(kiln, "u", "val_loss")
    assert curve[0] > curve[1] > curve[2]
    assert made["u"]["val_loss"] == pytest.approx(curve[kept])
    assert held_out_loss(kiln, load(kiln.data / "students/u/model")) == curve[kept]


def test_every_template_is_saved_with_its_arguments(kiln, tiny, tmp_path):
    folder = Path(shutil.copytree(tiny, tmp_path / "m"))
    loop = "\n{{ mood }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    loop += "{% if add_generation_prompt %}[assistant]{% endif %}"
    (folder / "chat_template.jinja").write_text(loop)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools" + loop)
    params = {"tokenizer": {"path": folder}, "template_args": {"mood": "it's {{ fine"}, "pack": {"val_fraction": 0}}
    student = {"path": folder, "args": {"max_steps": 0}}
    kiln.run(
        params | {"sources": {"s": kiln.source([{"messages": chat("a", "b")}], "messages")}, "students": {"u": student}}
    )
    tokenizer = AutoTokenizer.from_pretrained(kiln.data / "students/u/model")
    assert [tokenizer.apply_chat_template(chat("a", "b"), tokenize=False)] == kiln.texts()
    assert tokenizer.apply_chat_template(chat("a"), [{"name": "f"}], tokenize=False, mood="calm").startswith(
        "tools\ncalm"
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"args": {"report_to": "swanlab"}}, "swanlab is not installed"),
        ({"lora": {"alpha": 8}}, 'Did you mean "lora_alpha"'),
        ({"lora": {"target_modules": ["q_proj", "nowhere"]}}, r"students\.u\.lora: .*nowhere"),
        ({"divergence": "reverse", "teacher": None}, "only with a teacher"),
        ({"rows_per_step": 3, "args": {"per_device_train_batch_size": 2}}, "no multiple"),
        ({"alpha": 0.9, "teacher": None}, "Name a teacher"),
        ({"lora": {"quantize": 3}}, "must be 4bit or 8bit"),
        ({"args": {"auto_find_batch_size": True}}, "depend on the machine"),
    ],
)
def test_mistakes(kiln, tiny, tmp_path, entry, message):
    with pytest.raises(KilnError, match=message):
        students(kiln, tiny, tmp_path / "m", u=entry)


def test_a_lack_of_memory_is_called_that(kiln, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(DistillationTrainer, "training_step", lambda *_: torch.empty(2**50))
    with pytest.raises(KilnError, match="training runs out of memory"):
        students(kiln, tiny, tmp_path / "m", u={})


@pytest.mark.parametrize(
    ("more", "lora"), [({}, None), ({"fsdp": True}, None), ({"fsdp": True}, {"r": 2, "lora_dropout": 0.3})]
)
def test_two_processes_follow_one_and_resume_after_a_kill(kiln, tiny, tmp_path, more, lora):
    args = {"max_steps": 16, "save_steps": 4, "learning_rate": 0.003} | more
    students(kiln, tiny, tmp_path / "m", u={"rows_per_step": 4, "lora": lora, "args": args})
    assert [len(kiln.ws.dataset(split)) % 2 for split in ("train", "val")] == [1, 1]  # so one process runs short
    alone = {name: column(kiln, "u", name) for name in ("loss", "val_loss", "val_kl")}
    kiln.env = {"TOKENKILN_TRAIN_PROCESSES": "2"}
    with kiln.start(sys.executable, "-m", "stages.train", "u") as process:
        while not list(kiln.data.glob(".work/resume/train-*/*/complete")):
            assert process.poll() is None, process.communicate()[0]
            time.sleep(0.01)
        members = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.communicate(timeout=60)
    assert not [member for member in psutil.wait_procs(members, 5)[1] if member.status() != psutil.STATUS_ZOMBIE]
    sharded = list(kiln.data.glob(".work/resume/train-*/*/pytorch_model_fsdp*"))
    assert bool(sharded) == bool(more)
    with forked_trainers(tmp_path / "log"):
        kiln.stage("train", "u")
    assert "resuming from" in (tmp_path / "log").read_text()
    for name, expected in alone.items():
        assert column(kiln, "u", name) == pytest.approx(expected, abs=2e-3)
    kiln.cli("export", "out", "--student", "u")
    assert held_out_loss(kiln, load(kiln.root / "out")) == column(kiln, "u", "val_loss")[-1]
