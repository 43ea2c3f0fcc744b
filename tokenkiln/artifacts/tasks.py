"""tasks/K: the items that models are scored on."""

from typing import Any

import msgspec

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.config.plans import Job

Objects = list[dict[str, Any]]  # messages, tools or calls, as the user wrote them


class TaskManifest(Manifest, kw_only=True, omit_defaults=True):
    rows: int
    items: int
    warnings: list[str] = []
    lm_eval: str | None = None  # the version that built its requests
    jobs: list[Job] = []


class Ask(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Requests of lm-eval's that share a context. They become one prompt."""

    job: int  # its place among the manifest's jobs
    messages: Objects = []  # a chat template renders these before the context
    context: str = ""  # or the whole document
    continuations: list[str] = []
    repeats: int = 1


class TaskItem(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    description: str  # stands before the few-shot examples
    prompt: str  # of a conversation, the user's last turn. For perplexity, the document
    groups: dict[str, str]  # such as family → sum. Scores are broken down by these
    choices: list[str] = []
    answers: list[str]  # each of them is right
    shots: list[tuple[str, str]] = []  # few-shot examples: a prompt and its answer

    system: str = ""
    messages: Objects = []  # all turns after the system prompt, if the row is a conversation
    tools: Objects = []
    variables: dict[str, Any] = {}  # the row's own for the chat template
    calls: Objects = []  # the right ones, each with a name and arguments

    asks: list[Ask] = []  # what lm-eval asks about it without a chat template
    chat_asks: list[Ask] = []  # and with one


class TaskItems(Artifact[TaskManifest]):
    manifest_type = TaskManifest

    def read(self) -> list[TaskItem]:
        return list(self.lines("items.jsonl", TaskItem))
