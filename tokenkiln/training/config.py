"""The `students` keys of params.yaml, their rules, and the plan for training one.

docs/params.md explains each key.
"""

import json
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Annotated, Literal

from tokenkiln.chat.config import TemplateConfig, TokenizerPlan
from tokenkiln.core.errors import KilnError, choose, nearest
from tokenkiln.core.files import read_cached_json, user_cache, write_atomic
from tokenkiln.core.settings import Choice, Count, Options, Range, Settings, Share, require_one_origin
from tokenkiln.distill.plans import LogitsPlan
from tokenkiln.evaluation.config import ScoredStudentConfig
from tokenkiln.models.ref import ModelRef
from tokenkiln.preparation.config import LearnerConfig, MixConfig, PackConfig
from tokenkiln.training.losses import LOSSES, USUAL_ALPHA

_SET_BY_THE_STAGE = (
    *("output_dir", "resume_from_checkpoint", "remove_unused_columns", "use_cpu"),
    *("base_model_name_or_path", "revision", "peft_type", "inference_mode"),
)
_QUANTIZE, _PRECISIONS = "quantize", ("4bit", "8bit")  # our own option among those of `lora`
_GPUS_TO_FILL = 8
_LIST_OPTIONS = """
import dataclasses, importlib, json, sys
kind = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
print(json.dumps([field.name for field in dataclasses.fields(kind) if field.init]))
"""


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(Settings):
    """A student's `on_policy`: how often it answers its sources' prompts, and how it samples."""

    rounds: Annotated[int, Range(1, 100)] = 1
    n: Annotated[int, Range(1, 1024)] = 1
    temperature: Annotated[float, Range(0, 100)] = 1.0
    top_p: Annotated[float, Range(0, 1, open_low=True)] = 1.0
    top_k: Count | None = None
    max_new_tokens: Count = 512


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Settings):
    """A student's keys that say how it is trained."""

    loss: Choice[Literal["sft", "dpo"]] = "sft"
    alpha: Share | None = None
    divergence: str = "forward"
    beta: Annotated[float, Range(0, 100)] | None = None
    on_policy: OnPolicyConfig | None = None
    lora: Options | None = None
    rows_per_step: Count | None = None
    args: Options = field(default_factory=dict)

    @property
    def teachers_share(self) -> float:
        """Return `alpha`. Cross-entropy on a student's own samples would train its mistakes, so for those it is 1."""
        return (1.0 if self.on_policy else USUAL_ALPHA) if self.alpha is None else self.alpha

    @property
    def batch_rows(self) -> int:
        """Return the number of packed sequences in one forward pass."""
        return self.args.get("per_device_train_batch_size", 1)

    @property
    def batches_per_step(self) -> int:
        """Return the number of batches in a step, which the processes share. No machine has a say in it."""
        if self.rows_per_step:
            return self.rows_per_step // self.batch_rows
        return self.args.get("gradient_accumulation_steps", _GPUS_TO_FILL)

    @property
    def quantize(self) -> str | None:
        """Return "4bit" or "8bit" if the frozen weights are to be quantised on loading."""
        return (self.lora or {}).get(_QUANTIZE)

    @property
    def peft_options(self) -> Options:
        """Return the options of `lora` that are peft's."""
        return {name: value for name, value in (self.lora or {}).items() if name != _QUANTIZE}

    @property
    def recomputes(self) -> bool:
        """Say whether activations are computed again in the backward pass. transformers has two names for that."""
        return bool(self.args.get("gradient_checkpointing") or self.args.get("activation_checkpointing"))

    @property
    def is_baseline(self) -> bool:
        """Say whether the student is to stay untrained, with `max_steps: 0`. Trainer would read that as no limit."""
        return self.args.get("max_steps") == 0


@dataclass(frozen=True, kw_only=True)
class StudentConfig(ScoredStudentConfig, TrainingConfig, LearnerConfig):
    """An entry of `students` in params.yaml."""


@dataclass(frozen=True)
class DataPlan:
    """What one student learns from."""

    mix: dict[str, MixConfig] | None = None  # its own sources, with those for validation. None: the pack
    teachers: dict[str, str] = field(default_factory=dict)  # by source
    asked: list[str] = field(default_factory=list)  # the sources whose prompts it answers itself
    has_pairs: bool = False  # its mix holds each rejected answer too, after the chosen one


@dataclass(frozen=True)
class RoundsPlan:
    """What a student's on-policy rounds need beside its own settings."""

    scorers: dict[str, LogitsPlan]  # for each source whose prompts it answers
    pack: PackConfig
    key: str  # a hash of all in `scorers` that changes the result


@dataclass(frozen=True)
class TrainPlan:
    """The plan of the `train` stage for one student."""

    student: str
    model: ModelRef  # the published one, from which the first student of its lineage starts
    tokenizer: TokenizerPlan | None
    training: TrainingConfig
    template: TemplateConfig
    base_name: str | None = None  # the base model's repo or path as given, which a saved adapter names
    data: DataPlan = DataPlan()
    saves_adapter: bool = False  # with `lora`, it is otherwise stored merged
    start: "TrainPlan | None" = None  # of the student that it starts from
    rounds: RoundsPlan | None = None
    is_continued: bool = False  # only while it runs: `model` is now the trained student that it starts from

    @property
    def before(self) -> "TrainPlan | None":
        """Return the plan of the weights that it starts from: its earlier rounds, or another student."""
        if (on_policy := self.training.on_policy) and on_policy.rounds > 1:
            return replace(
                self, training=replace(self.training, on_policy=replace(on_policy, rounds=on_policy.rounds - 1))
            )
        return self.start

    def nameless(self) -> "TrainPlan":
        """Return a copy with only its own settings that decide its weights."""
        model = replace(self.model, origin=replace(self.model.origin, key=""))
        model = replace(model, base=model.base and replace(model.base, key=""))
        rounds = self.rounds and RoundsPlan({}, self.rounds.pack, self.rounds.key)
        named = sorted(set(self.data.teachers.values()))  # its manifest has their names
        data = DataPlan(teachers=dict(zip(named, named, strict=True)))
        return replace(self, student="", model=model, tokenizer=None, start=None, rounds=rounds, data=data)


def validate_student(key: str, student: StudentConfig, is_a_model: bool) -> None:
    """Raise an error if a student's keys are unknown to the trainer, or contradict each other."""
    if student.from_ and (student.repo or student.path or student.revision):
        raise KilnError(f"{key}: it starts from another student, so it takes no repo, path or revision.")
    if not student.from_:
        require_one_origin(key, student, "repo", "path")
    if student.sources is not None and not any(weight != 0 for weight in student.weights.values()):
        raise KilnError(f"{key}.sources: name a source with a weight above 0, or remove the key to train on the pack.")
    if is_a_model:
        raise KilnError(f"{key}: a model has this name too, and their scores would collide. Rename one.")
    _validate_training(key, student)


def _validate_training(key: str, training: StudentConfig) -> None:
    _validate_options(f"{key}.args", training.args, "transformers", "TrainingArguments")
    _validate_options(f"{key}.lora", training.peft_options, "peft", "LoraConfig", _QUANTIZE)
    if training.quantize not in (None, *_PRECISIONS):
        raise KilnError(f"{key}.lora.quantize: must be 4bit or 8bit, but is {training.quantize!r}.")
    if not training.teacher and training.alpha not in (None, 0, USUAL_ALPHA):
        raise KilnError(f"{key}.alpha: it is the share of a teacher's KL in the loss. Name a teacher, or remove it.")
    divergence = choose(f"{key}.divergence", training.divergence, LOSSES)
    for name, is_set in (("divergence", divergence != "forward"), ("on_policy", training.on_policy)):
        if is_set and not (training.teacher and training.teachers_share):
            raise KilnError(f"{key}.{name}: applies only with a teacher, and an alpha above 0.")
    if training.loss == "dpo" and training.teacher:
        raise KilnError(
            f"{key}.teacher: with loss: dpo, the reference is the model that it starts as. Remove this key."
        )
    if training.beta is not None and divergence != "jsd" and training.loss != "dpo":
        raise KilnError(f"{key}.beta: applies only with divergence: jsd, or with loss: dpo.")
    if divergence == "jsd" and (training.beta or 0) > 1:
        raise KilnError(f"{key}.beta: must be at most 1 with divergence: jsd, but is {training.beta}.")
    if training.loss == "dpo" and training.beta == 0:
        raise KilnError(f"{key}.beta: must be above 0 with loss: dpo, or nothing would be learnt.")
    if training.on_policy and training.on_policy.n > 1 and not training.on_policy.temperature:
        raise KilnError(
            f"{key}.on_policy.temperature: at 0, a prompt's samples would all be the same. Raise it, or set n: 1."
        )
    _validate_step(key, training)


def _validate_step(key: str, training: TrainingConfig) -> None:
    for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
        if type(value := training.args.get(name, 1)) is not int or value < 1:
            raise KilnError(f"{key}.args.{name}: must be a whole number from 1 on, but is {value!r}.")
    if training.args.get("auto_find_batch_size"):
        raise KilnError(
            f"{key}.args.auto_find_batch_size: the result would depend on the machine's memory. "
            "Set per_device_train_batch_size."
        )
    if (training.rows_per_step or 0) % training.batch_rows:
        raise KilnError(
            f"{key}.rows_per_step: {training.rows_per_step} is no multiple of args.per_device_train_batch_size "
            f"({training.batch_rows})."
        )
    if training.rows_per_step and "gradient_accumulation_steps" in training.args:
        raise KilnError(f"{key}: set rows_per_step or args.gradient_accumulation_steps, not both.")


def _validate_options(key: str, names: Iterable[str], package: str, kind: str, *ours: str) -> None:
    for name in names:
        if name in _SET_BY_THE_STAGE:
            raise KilnError(f"{key}.{name}: the train stage sets this itself.")
        if name not in (known := [*_options(package, kind), *ours]):
            raise KilnError(f"{key}.{name}: {kind} has no such option. {nearest(name, known)}")


def _options(package: str, kind: str) -> list[str]:
    """List a config class's options. Importing it is slow, so a child process does that once for each release."""
    file = user_cache("training_args") / f"{package}-{version(package)}.json"
    if known := read_cached_json(file, list[str]):
        return known
    command = [sys.executable, "-P", "-c", _LIST_OPTIONS, package, kind]
    asked = subprocess.run(command, capture_output=True, text=True, check=False)
    if asked.returncode:
        raise KilnError(f"students: {package} cannot be imported, so nothing can be trained.\n{asked.stderr}")
    write_atomic(file, asked.stdout.splitlines()[-1].encode())
    return json.loads(file.read_bytes())
