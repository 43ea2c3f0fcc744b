"""The records and artifacts of evaluation, for a model M and a task K.

- data/tasks/K has the items that models are scored on.
- data/prompts/M/K has those items as the model's token ids.
- data/predictions/M/K has what the model made of each prompt.

`results.py` has the scores.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from tokenkiln.chat.notation import Notation
from tokenkiln.chat.reading import Fault
from tokenkiln.core.artifact import Artifact, Manifest
from tokenkiln.core.errors import KilnError, choose
from tokenkiln.core.sampling import covering_subset
from tokenkiln.models.completions import UNANSWERED, Ended
from tokenkiln.models.config import SamplingConfig
from tokenkiln.models.engine import Probe

# What a task needs from a model: new text, or the likelihood of its gold answers, of its choices or of whole
# documents. A task of lm-eval's may mix these.
RequestKind = Literal["generate", "answers", "choices", "documents", "lm_eval"]

Objects = list[dict[str, Any]]  # messages, tools or calls, as the user wrote them

TOOLS = "tools.jsonl"  # beside prompts' ids


@dataclass(frozen=True)
class Job:
    """What a model does with a prompt: generate, or give the likelihood of its continuations or of a document."""

    kind: Literal["generate", "likelihood", "rolling"]
    max_new_tokens: int = 0
    stop: list[str] = field(default_factory=list)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    samples: int = 1


class TaskManifest(Manifest, kw_only=True, omit_defaults=True):
    """The manifest of data/tasks/K."""

    rows: int
    items: int
    warnings: list[str] = []
    lm_eval: str | None = None  # the version that built its requests
    jobs: list[Job] = []


class LmEvalRequest(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Requests of lm-eval's that share a context. They become one prompt."""

    job: int  # its place among the manifest's jobs
    messages: Objects = []  # a chat template renders these before the context
    context: str = ""  # the text before the continuation or, for perplexity, the whole document
    continuations: list[str] = []
    repeats: int = 1


class TaskItem(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One question of a task, with its right answers."""

    id: str
    description: str  # stands before the few-shot examples
    prompt: str  # for a conversation, the user's last turn. For perplexity, the document
    groups: dict[str, str]  # such as family → sum. Scores are broken down by these
    choices: list[str] = []
    answers: list[str]  # each of them is right
    shots: list[tuple[str, str]] = []  # few-shot examples: a prompt and its answer

    system: str = ""
    messages: Objects = []  # all turns after the system prompt, if the row is a conversation
    tools: Objects = []
    variables: dict[str, Any] = {}  # the row's own for the chat template
    calls: Objects = []  # the right ones, each with a name and arguments
    alternatives: Objects = []  # for each of `calls`, all right values of each argument, where a row lists them
    any_call: bool = False  # it is right to call anything, and wrong to call nothing
    columns: dict[str, Any] = {}  # the row's values that a judge's prompt names

    asks: list[LmEvalRequest] = []  # what lm-eval asks about it without a chat template
    chat_asks: list[LmEvalRequest] = []  # lm-eval's requests with a chat template


class TaskItems(Artifact[TaskManifest]):
    """The reader of data/tasks/K."""

    manifest_type = TaskManifest

    def read(self) -> list[TaskItem]:
        """Return the task's items in order."""
        return list(self.lines("items.jsonl", TaskItem))


@dataclass(frozen=True)
class PreparedTask:
    """All that the `task` stage stores about a task."""

    items: list[TaskItem]
    # The texts by which `pack` recognises each item. Also of those outside a subset, which a later run may score.
    questions: list[list[str]]
    answers: list[list[str]]
    manifest: TaskManifest


def choose_subset(key: str, families: Sequence[str | None], size: int | None, seed: int) -> list[int]:
    """Return the indices of a task's `subset`, which has at least one item of every family."""
    if size and size < len(set(families)):
        raise KilnError(f"{key}.subset: {size} items cannot cover {len(set(families))} families.")
    return covering_subset(families, size, seed)


@dataclass(frozen=True)
class Prompt:
    """One stored prompt as token ids."""

    input_ids: np.ndarray
    token_type_ids: np.ndarray | None
    continuations: list[np.ndarray]  # the answers or choices whose likelihood is asked for


class Conversation(msgspec.Struct, omit_defaults=True):
    """A prompt for a server that takes messages."""

    messages: Objects
    tools: Objects = []
    variables: dict[str, Any] = {}


def write_prompts(folder: Path, sequences: Sequence[np.ndarray], counts: Sequence[int], type_id: int | None) -> None:
    """Store prompts' ids. `sequences` has each prompt and then its continuations, `counts[i]` for prompt i."""
    ids = np.concatenate(sequences).astype("<u4")
    (folder / "ids.bin").write_bytes(ids.tobytes())
    (folder / "offsets.bin").write_bytes(np.cumsum([0, *map(len, sequences)], dtype="<i8").tobytes())
    (folder / "items.bin").write_bytes(np.cumsum([0, *counts], dtype="<i8").tobytes())
    if type_id is not None:
        (folder / "token_type_ids.bin").write_bytes(np.full(len(ids), type_id, "u1").tobytes())


class PromptsManifest(Manifest, kw_only=True, omit_defaults=True):
    """The manifest of data/prompts/M/K."""

    count: int
    total: int  # like the next three, of the prompts' tokens
    median: float
    p95: int
    max: int
    mode: str
    request: RequestKind
    unrepresentable: int  # texts with characters that the tokenizer lacks
    terminators: list[str]  # texts that end a generation
    pad_id: int
    token_type_ids: bool
    tokenizer: str  # the tokenizer's fingerprint. Empty if the prompts are conversations, and not ids
    warnings: list[str] = []  # what the prompts leave out
    jobs: list[tuple[int, Job]] = []  # for a task of lm-eval's: how many prompts in a row have each job
    notation: Notation | None = None  # by which the model's outputs are read, if it is given a chat template
    has_tools: bool = False
    max_new_tokens: int | None = None  # in place of the score's default, if the gold answers need more


class Prompts(Artifact[PromptsManifest]):
    """The reader of data/prompts/M/K, and a sequence of `Prompt`s."""

    manifest_type = PromptsManifest

    def __len__(self) -> int:
        return self.manifest.count

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Prompt:
        if not self.manifest.tokenizer:
            raise KilnError(f"{self.path} holds messages and no ids, since its server tokenizes them itself.")
        index = range(len(self))[index]
        ids, offsets = self.array("ids.bin", "<u4"), self.array("offsets.bin", "<i8")
        first, end = self.array("items.bin", "<i8")[index : index + 2]
        spans = [slice(offsets[i], offsets[i + 1]) for i in range(first, end)]
        types = self.array("token_type_ids.bin", "u1")[spans[0]] if self.manifest.token_type_ids else None
        return Prompt(ids[spans[0]], types, [ids[span] for span in spans[1:]])

    def conversations(self) -> list[Conversation]:
        """Return the prompts of a hosted model, which are stored as messages."""
        return list(self.lines("messages.jsonl", Conversation))

    def tools(self) -> list[Objects]:
        """Return the tools that each prompt offers."""
        if not self.manifest.has_tools:
            return [[] for _ in range(len(self))]
        return [each.tools for each in self.lines(TOOLS, Conversation)]

    def pad(self, indices: Sequence[int], padding_side: str = "left") -> dict[str, np.ndarray]:
        """Return a padded int64 batch of `input_ids`, `attention_mask` and, if there are any, `token_type_ids`."""
        left = choose("padding_side", padding_side, ("left", "right")) == "left"
        prompts = [self[index] for index in indices]
        width = max((len(prompt.input_ids) for prompt in prompts), default=0)
        names = ["input_ids", "attention_mask"]
        if self.manifest.token_type_ids:
            names.append("token_type_ids")
        batch = {name: np.zeros((len(prompts), width), np.int64) for name in names}
        batch["input_ids"][:] = self.manifest.pad_id
        for row, prompt in enumerate(prompts):
            span = slice(width - len(prompt.input_ids), width) if left else slice(len(prompt.input_ids))
            batch["input_ids"][row, span] = prompt.input_ids
            batch["attention_mask"][row, span] = 1
            if prompt.token_type_ids is not None:
                batch["token_type_ids"][row, span] = prompt.token_type_ids
        return batch


class PredictionsManifest(Manifest, kw_only=True, omit_defaults=True):
    """The manifest of data/predictions/M/K."""

    count: int  # the number of predictions. The samples of one prompt follow each other
    request: RequestKind
    ended: dict[str, int]
    engine: str | None = None  # None for a user's own generator
    route: str | None = None
    probe: Probe | None = None
    samples: int = 1
    mode: str | None = None
    warnings: list[str] = []  # what the prompts left out
    libraries: dict[str, str] = {}
    model: str = ""  # a hash that is the same for all results of one model
    reads: dict[str, str] = {}  # the workspace's files that a user's generator read, with their hashes
    prompt_tokens: int = 0  # like the next two, of generated predictions only
    tokens: int = 0
    extra_tokens: int = 0  # as in `Completion`
    causes: dict[str, int] = {}  # the server's words for the outputs that it stopped, refused or failed on
    left_out: list[str] = []  # fields of the requests that the server refused


class Prediction(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A generated text, or the likelihood of each of an item's answers or choices."""

    text: str | None = None  # the answer, without its reasoning and its calls
    ended: Ended | None = None
    numbers: dict[str, float] | None = None  # from a user's own generator
    calls: Objects | None = None
    reasoning: str | None = None
    reasoning_tokens: int = 0
    fault: Fault | None = None  # why the output cannot be read. It is then wrong
    # As in `Completion`, whose `tokens` are `written_tokens` here.
    prompt_tokens: int = 0
    written_tokens: int = 0
    extra_tokens: int = 0
    cause: str = ""
    error: str = ""
    left_out: tuple[str, ...] = ()

    logprobs: list[float] = []
    greedy: list[bool] = []  # whether greedy decoding would have given this answer
    texts: list[str] = []  # the most likely token in the place of each of the answer's
    tokens: int | None = None  # in a document
    truncated: bool = False  # the prompt lost its start, as `too_long: truncate` allows

    @property
    def is_answered(self) -> bool:
        """Say whether the output is an answer, and can be read."""
        return not (self.fault or self.ended in UNANSWERED)

    @property
    def answer(self) -> str:
        """Return the text that may be scored, which is empty if the output is no answer or cannot be read."""
        return (self.text or "") if self.is_answered else ""


class Predictions(Artifact[PredictionsManifest]):
    """The reader of data/predictions/M/K."""

    manifest_type = PredictionsManifest

    def read(self) -> list[Prediction]:
        """Return the predictions in the prompts' order."""
        return list(self.lines("predictions.jsonl", Prediction))
