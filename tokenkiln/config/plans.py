"""What each stage is told. A plan holds no absolute path, time, package version or runtime setting."""

from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from typing import Literal

from tokenkiln.config import schema
from tokenkiln.util.files import digest

# Stands in for the source hash in teacher plans and shard keys, so that editing a comment costs no GPU hours.
# Raise it when stored values change: tests/stages/test_logits.py holds the golden output.
LOGITS_VERSION = 1
GENERATE_VERSION = 1  # the same for the keys of generated samples

# What a task needs from a model: new text, or the likelihood of its gold answers, of its choices or of whole
# documents. A task of lm-eval's may mix these.
RequestKind = Literal["generate", "answers", "choices", "documents", "lm_eval"]

_NEWER_FIELDS = ("serving", "edition", "folder", "base", "output", "add_special_tokens")
_DECIDING_FILES = ("config.json", "adapter_config.json", "*quant*config.json", "*.safetensors", "*.index.json")


def plan_path(stage: str, name: str) -> str:
    return f"data/plans/{stage}/{name}.json" if name else f"data/plans/{stage}.json"


def plan_values(plan: "Plan") -> dict[str, object]:
    """Leaves newer fields out where they are unused, so that teachers' plans keep their bytes."""

    def without_unused(fields: list[tuple[str, object]]) -> dict[str, object]:
        return {name: value for name, value in fields if value is not None or name not in _NEWER_FIELDS}

    return asdict(plan, dict_factory=without_unused)


@dataclass(frozen=True)
class Pinned:
    """A Hub commit, or local files by content."""

    key: str
    repo: str | None = None
    commit: str | None = None
    files: dict[str, str] = field(default_factory=dict)  # relative name → SHA-256, in reading order


@dataclass(frozen=True)
class RowsPlan:
    origin: Pinned
    reading: schema.Reading
    columns: list[list[str]]  # a row must have every column of one of these lists
    renamed: dict[str, str] = field(default_factory=dict)  # a field → its column, which some row must have
    in_where: list[str] = field(default_factory=list)  # more columns that some row must have
    keys_in_where: list[str] = field(default_factory=list)  # and keys inside those


@dataclass(frozen=True)
class DownloadPlan:
    source: str
    rows: RowsPlan


@dataclass(frozen=True)
class TokenizerPlan:
    origin: Pinned
    options: schema.TokenizerOptions
    chat_template: Pinned | None = None


@dataclass(frozen=True)
class FormatPlan:
    source: str
    formatting: schema.Formatting
    template: schema.Template
    format: schema.Format
    choosing: schema.Choosing = field(default_factory=schema.Choosing)
    check: schema.Check | None = None  # None unless a model writes the answers
    check_code: str | None = None


@dataclass(frozen=True)
class Job:
    """What a model does with a prompt: write on, or give the likelihood of its continuations or of a document."""

    kind: Literal["generate", "likelihood", "rolling"]
    max_new_tokens: int = 0
    stop: list[str] = field(default_factory=list)
    sampling: schema.Sampling = field(default_factory=schema.Sampling)
    samples: int = 1


@dataclass(frozen=True)
class HarnessPlan:
    """A task, group or tag of lm-eval's."""

    key: str
    name: str
    version: str  # of lm-eval, from pins.json
    folders: list[str]  # those of lm-eval's own that define it
    tags: dict[str, list[str]]  # each tag that it names, with its tasks
    own_folder: Pinned | None
    own_settings: str  # a hash of the user's task files, with all that they include
    data: list[Pinned]
    allow_code: bool
    fewshot: int | None
    seed: int
    limit: int | None
    subset: int | None
    system: str | None
    generation: schema.Options  # laid over each task's generation_kwargs


@dataclass(frozen=True)
class TaskPlan:
    task: str
    rows: RowsPlan | None  # None for a task of lm-eval's
    shots: RowsPlan | None
    items: schema.Items
    request: RequestKind
    private: bool
    calls: bool = False  # its gold answers are tool calls
    harness: HarnessPlan | None = None
    chat: bool = False  # some model needs lm-eval's requests as conversations


@dataclass(frozen=True)
class PackPlan:
    pack: schema.Pack
    sources: dict[str, schema.Mix]
    tasks: list[str]


@dataclass(frozen=True)
class ModelPlan:
    origin: Pinned
    loading: schema.Loading
    serving: schema.Serving | None = None  # None: transformers computes it
    edition: int | None = None
    folder: str | None = None  # a hash of its path, if nothing else tells it from other models on a server
    base: Pinned | None = None  # the model that it changes, if it is an adapter
    output: list[str] | None = None  # the artifact that holds it, if a stage made it: ["students", "tuned"]

    @property
    def files(self) -> dict[str, str]:
        """The local files that can decide what it computes. Subfolders hold only chat templates."""
        return {name: sha256 for name, sha256 in self.origin.files.items() if "/" not in name}

    @property
    def extra_key_parts(self) -> list[object]:
        """Return the server, base model and edition, where set. They join the weights' hashes in every key."""
        # A server gives no log-sum-exp, and nothing proves that it holds the pinned weights.
        served: list[object] = [self.serving.engine, self.serving.served_as, self.folder] if self.serving else []
        if self.base:
            served.append([self.base.commit, self._deciding(self.base).files])
        return [*served, self.edition] if self.edition else served

    @property
    def key_parts(self) -> list[object]:
        """Return all that decides the model's numbers. Stored keys are hashes of this list, so it must not change."""
        return [self.origin.commit, self.files, self.loading.dtype, self.extra_key_parts]

    @property
    def identity(self) -> list[object]:
        """Return a value that is equal for all entries that can share one loaded model. It is never stored."""
        return [self.origin.repo, self.loading, self.output, *self.deciding().key_parts]

    def probe_key(self) -> str:
        """Return the key that a server's probes are stored under."""
        return digest(self.key_parts)[:16]

    def writer_key(self, version: int) -> str:
        """Return the key that all of the model's generated samples share."""
        return digest([version, *self.deciding().key_parts])

    def shard_salt(self, version: int, settings: list[object]) -> bytes:
        """Return the bytes that the names of all shards made with these settings are hashed with."""
        return digest([version, *self.key_parts[:-1], *settings, *self.extra_key_parts]).encode()

    def base_key(self) -> str:
        """Return the key of the weights that an adapter changes, if it is trained from this model."""
        model = self.deciding()
        base = model.base or model.origin
        return digest([base.commit, base.files])[:16]

    def deciding(self) -> "ModelPlan":
        """With only the files that decide its distribution for given ids."""
        return replace(self, origin=self._deciding(self.origin), base=self.base and self._deciding(self.base))

    def _deciding(self, origin: Pinned) -> Pinned:
        patterns = (*_DECIDING_FILES, "*.py", "*.json") if self.loading.trust_remote_code else _DECIDING_FILES
        names = [name for name in origin.files if "/" not in name and any(fnmatch(name, each) for each in patterns)]
        return replace(origin, files={name: origin.files[name] for name in names})


@dataclass(frozen=True)
class TeacherPlan:
    model: ModelPlan
    tokenizer: TokenizerPlan | None
    storing: schema.Storing
    limit: int | None
    shard_rows: int


@dataclass(frozen=True)
class LogitsPlan:
    teacher: str
    source: str
    scoring: TeacherPlan | None  # None: this teacher leaves this source out


@dataclass(frozen=True)
class WriterPlan:
    model: ModelPlan
    tokenizer: TokenizerPlan | None  # None for a server that takes messages
    writing: schema.Writing
    formatting: schema.Formatting  # only what decides the prompts
    choosing: schema.Choosing


@dataclass(frozen=True)
class GeneratePlan:
    source: str
    writer: WriterPlan | None  # None: the source has its own answers


@dataclass(frozen=True)
class PretokenizePlan:
    model: str
    task: str
    tokenizer: TokenizerPlan | None  # None: the workspace's own
    training_tokenizer: TokenizerPlan | None  # lends its chat template in `train` mode
    mode: schema.Mode
    template: schema.Template
    request: RequestKind
    answer_prefix: str | None
    max_new_tokens: int | None
    private: bool
    as_messages: bool = False  # for a server that has a template and a tokenizer of its own


@dataclass(frozen=True)
class PredictPlan:
    model: str
    task: str
    weights: ModelPlan | None  # None: a generator with no model behind it
    tokenizer: TokenizerPlan | None
    job: Job | None  # None: lm-eval says for each prompt
    too_long: str
    generator: schema.Options | None
    generator_code: str | None
    private: bool
    seed: int = 0
    window: int | None = None


@dataclass(frozen=True)
class EvaluatePlan:
    model: str
    task: str
    scoring: schema.Scoring
    private: bool
    harness: HarnessPlan | None = None
    metric: str | None = None


@dataclass(frozen=True)
class TaskSteps:
    pretokenize: PretokenizePlan
    predict: PredictPlan
    evaluate: EvaluatePlan


@dataclass(frozen=True)
class ScorePlan:
    model: str
    tasks: dict[str, TaskSteps]


@dataclass(frozen=True)
class AssignPlan:
    student: str
    teacher: str | None
    sources: list[str]


@dataclass(frozen=True)
class TrainPlan:
    student: str
    model: ModelPlan
    tokenizer: TokenizerPlan | None
    training: schema.Training
    template: schema.Template
    base_name: str | None = None  # its repo or path as given, which a saved adapter names
    curve_files: bool = False  # an older dvc.yaml does not list them


@dataclass(frozen=True)
class ReportPlan:
    sources: list[str]
    teachers: list[str]
    tasks: list[str]
    models: list[str]
    students: list[str]
    generated: list[str] = field(default_factory=list)  # the sources whose answers a model wrote


Plan = (
    TokenizerPlan
    | DownloadPlan
    | GeneratePlan
    | FormatPlan
    | TaskPlan
    | PackPlan
    | LogitsPlan
    | AssignPlan
    | TrainPlan
    | PretokenizePlan
    | PredictPlan
    | EvaluatePlan
    | ScorePlan
    | ReportPlan
)
