"""Every key of params.yaml, with its type and default. docs/params.md says what each one means.

An entry such as `Source` is the sum of small classes, one for each stage that reads it. A plan takes only its own.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from tokenkiln.config.kinds import Choice, Count, Many, Natural, Range, Settings, Share

Overlong = Choice[Literal["drop", "truncate", "error"]]
Mode = Choice[Literal["auto", "chat", "plain", "raw", "train"]]
Dtype = Choice[Literal["auto", "float32", "bfloat16", "float16"]]
FileType = Choice[Literal["json", "jsonl", "csv", "tsv", "parquet", "arrow", "txt"]]
Options = dict[str, Any]  # handed on as they are, to a template, a generator or transformers

GROUPS = ("sources", "teachers", "tasks", "models", "students")
DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Origin(Settings):
    repo: str | None = None
    revision: str | None = None
    path: str | None = None


@dataclass(frozen=True, kw_only=True)
class Synthetic(Settings):
    n: Annotated[int, Range(1, 10_000_000)] = 200
    families: Many[Choice[Literal["sum", "reverse", "sort", "chain"]]] = field(
        default_factory=lambda: ["sum", "reverse", "sort", "chain"]
    )
    templates: Many[Choice[Literal["terse", "question", "command"]]] = field(
        default_factory=lambda: ["terse", "question", "command"]
    )
    depths: Many[Annotated[int, Range(1, 20)]] = field(default_factory=lambda: [1, 2, 3])
    seed: Natural = 0


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    name: str | None = None
    split: str | None = None
    limit: Count | None = None
    file_type: FileType | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    columns: Many[str] = field(default_factory=list)
    rows_at: str | None = None
    sample_by: Choice[Literal["line", "paragraph", "document"]] = "line"
    synthetic: Synthetic | None = None


@dataclass(frozen=True, kw_only=True)
class Rows(Origin, Reading):
    pass


@dataclass(frozen=True, kw_only=True)
class Continuation(Settings):
    cut: Choice[Literal["tokens", "words"]] = "tokens"
    prompt_fraction: Annotated[float, Range(0, 1, open_low=True, open_high=True)] = 0.3
    min_tokens: Annotated[int, Range(2)] = 8
    min_words: Count = 50
    max_words: Count = 1000
    instruction: str | None = None


@dataclass(frozen=True, kw_only=True)
class Formatting(Continuation):
    format: str
    fields: dict[str, str] = field(default_factory=dict)
    ignore_columns: Many[str] = field(default_factory=list)
    system: str | None = None
    train_on: Choice[Literal["assistant", "last", "all"]] = "assistant"
    split_turns: bool = False
    special_tokens: Choice[Literal["text", "parse"]] = "text"
    reasoning_as: str | None = None
    template_args: Options = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Mix(Settings):
    weight: Annotated[float, Range(0, 1000)] | None = None
    tokens: Count | None = None
    use: Choice[Literal["train", "val"]] = "train"


@dataclass(frozen=True, kw_only=True)
class Choosing(Settings):
    where: str | None = None
    sample: Annotated[float, Range(0, 1, open_low=True)] | None = None


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Settings):
    tiktoken: str | None = None
    char: bool = False
    eos_token: str | None = None
    pad_token: str | None = None
    add_special_tokens: Many[str] | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class TokenizerSpec(Origin, TokenizerOptions):
    chat_template: str | None = None


@dataclass(frozen=True, kw_only=True)
class Template(Settings):
    jinja: str | None = None
    args: Options = field(default_factory=dict)
    date: str = "2025-01-01"
    add_bos: bool = False
    continue_instruction: str = "Continue the following text."


@dataclass(frozen=True, kw_only=True)
class Format(Settings):
    max_tokens: Annotated[int, Range(2)] | None = 2048
    overlong: Choice[Literal["drop", "truncate", "split", "error"]] = "drop"
    max_unmaskable: Share = 0.25


@dataclass(frozen=True, kw_only=True)
class Pack(Settings):
    strategy: Choice[Literal["best_fit", "concat"]] = "best_fit"
    seq_len: Annotated[int, Range(2, 2**24)] = 2048
    overlong: Overlong = "drop"
    shuffle: bool = True
    seed: Annotated[int, Range(0, 2**63)] = 1337
    val_fraction: Annotated[float, Range(0, 1, open_high=True)] = 0.02
    dedup: bool = True
    near_dedup: Annotated[float, Range(0.3, 1)] | None = None
    decontaminate: bool = True


@dataclass(frozen=True, kw_only=True)
class Loading(Settings):
    dtype: Dtype = "auto"
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class Serving(Settings):
    engine: Choice[Literal["transformers", "vllm", "openai"]] = "transformers"
    served_as: str | None = None


@dataclass(frozen=True, kw_only=True)
class Storing(Settings):
    top_k: Count = 100
    min_prob: Annotated[float, Range(0, 1, open_high=True)] = 0.0
    temperature: Annotated[float, Range(0, open_low=True)] = 1.0
    positions: Choice[Literal["targets", "all"]] = "targets"
    store_dtype: Choice[Literal["float16", "bfloat16", "float32"]] = "float16"


@dataclass(frozen=True, kw_only=True)
class LocalWeights(Origin, Loading):
    pass


@dataclass(frozen=True, kw_only=True)
class Weights(LocalWeights, Serving):
    edition: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Teacher(Weights, Storing):
    sources: Many[str] | None = None
    limit: Count | None = None
    shard_rows: Annotated[int, Range(2)] = 100


@dataclass(frozen=True, kw_only=True)
class Items(Settings):
    fields: dict[str, str] = field(default_factory=dict)
    description: str = ""
    prompt: str = "{{ prompt }}"
    answer: str = "{{ answer }}"
    choices: str = "{{ choices }}"
    text: str = "{{ text }}"
    system: str | None = None
    answer_is: Choice[Literal["auto", "text", "index", "index_from_1", "letter"]] = "auto"
    family: str | None = None
    group_by: Many[str] = field(default_factory=list)
    fewshot: Natural | None = None  # None: as many as a task of lm-eval's names, and otherwise none
    fewshot_sampler: Choice[Literal["fixed", "first", "per_item"]] = "fixed"
    subset: Count | None = None
    seed: Natural = 1234


@dataclass(frozen=True, kw_only=True)
class Decoding(Settings):
    max_new_tokens: Count = 32
    stop: Many[str] = field(default_factory=list)
    too_long: Choice[Literal["error", "wrong", "truncate"]] = "error"


@dataclass(frozen=True, kw_only=True)
class Scoring(Settings):
    score: str = "exact_match"
    extract: str | None = None
    extract_match: Choice[Literal["first", "last"]] = "first"
    ignore: Many[str] = field(default_factory=list)
    ignore_case: bool = False
    ignore_punctuation: bool = False


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    temperature: Annotated[float, Range(0, 100)] | None = None  # None: greedy for one sample, and 1 for several
    top_p: Annotated[float, Range(0, 1, open_low=True)] = 1.0
    top_k: Count | None = None

    def for_count(self, samples: int) -> "Sampling":
        """With its temperature filled in."""
        usual = 1.0 if samples > 1 else 0.0
        temperature = usual if self.temperature is None else self.temperature
        return Sampling(temperature=temperature, top_p=self.top_p, top_k=self.top_k)


@dataclass(frozen=True, kw_only=True)
class Writing(Sampling):
    n: Annotated[int, Range(1, 1024)] = 1
    seed: Natural = 0
    max_new_tokens: Count = 512
    stop: Many[str] = field(default_factory=list)
    mode: Choice[Literal["auto", "chat", "plain", "raw"]] = "auto"
    template_args: Options = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Generate(Weights, Writing):
    pass


@dataclass(frozen=True, kw_only=True)
class Check(Scoring):
    score: str | None = None  # type: ignore[assignment]
    _target_: str | None = None
    args: Options = field(default_factory=dict)
    keep: Choice[Literal["all", "first", "shortest"]] = "all"


@dataclass(frozen=True, kw_only=True)
class Source(Rows, Formatting, Mix, Choosing):
    generate: Generate | None = None
    check: Check | None = None


@dataclass(frozen=True, kw_only=True)
class Harness(Settings):
    lm_eval: str | None = None
    lm_eval_path: str | None = None
    metric: str | None = None
    allow_code: bool = False


@dataclass(frozen=True, kw_only=True)
class Task(Rows, Items, Decoding, Scoring, Sampling, Harness):
    max_new_tokens: Count | None = None  # type: ignore[assignment]  # None: the score's default, or lm-eval's
    samples: Annotated[int, Range(1, 1024)] = 1
    window: Annotated[int, Range(2)] | None = None
    preset: str | None = None
    fewshot_from: Rows | None = None
    mode: Mode = "auto"
    answer_prefix: str | None = None
    template_args: Options = field(default_factory=dict)
    private: bool = False


@dataclass(frozen=True, kw_only=True)
class Model(Weights):
    tokenizer: TokenizerSpec | None = None
    mode: Mode | None = None
    template_args: Options = field(default_factory=dict)
    generator: Options | None = None


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    teacher: str | None = None
    alpha: Share = 0.5
    divergence: Choice[Literal["forward", "reverse"]] = "forward"
    lora: Options | None = None
    rows_per_step: Count | None = None
    args: Options = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Student(LocalWeights, Training):
    mode: Mode = "train"


@dataclass(frozen=True, kw_only=True)
class Runtime(Settings):
    device: str = "auto"
    device_map: str | None = None
    workers: Count | None = None
    threads: Count | None = None
    train_processes: Count | None = None
    batch_tokens: Count | None = None
    cache_tokens: Count | None = None
    engine: Choice[Literal["local", "ray"]] = "local"
    ray_address: str | None = None
    servers: Many[str] = field(default_factory=list)
    vllm: str = "vllm"
    vllm_args: str = ""
    reuse: Choice[Literal["remote", "local"]] = "remote"
    fast_tokenizer: bool = True
    prompt_cache: Choice[Literal["use", "rebuild", "off"]] = "use"
    prompt_cache_dir: str | None = None

    @property
    def uses_ray(self) -> bool:
        """Say whether Ray's workers do the work. The key `engine` names that executor, and not a model's engine."""
        return self.engine == "ray"


@dataclass(frozen=True, kw_only=True)
class Params(Settings):
    tokenizer: TokenizerSpec = field(default_factory=TokenizerSpec)
    template: Template = field(default_factory=Template)
    template_args: Options = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    format: Format = field(default_factory=Format)
    pack: Pack = field(default_factory=Pack)
    teachers: dict[str, Teacher] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)
    students: dict[str, Student] = field(default_factory=dict)
    runtime: Runtime = field(default_factory=Runtime)
    user: Options = field(default_factory=dict)  # for the user's own stages. Never read, so always empty here


Part = TypeVar("Part", bound=Settings)


def project(kind: type[Part], entry: Settings) -> Part:
    """One stage's part of an entry: `project(Storing, teacher)` has `top_k`, but not `repo`."""
    names = [part.name for part in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: getattr(entry, name) for name in names})
