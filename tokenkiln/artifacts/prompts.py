"""prompts/M/K: a task's prompts as one model's token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.artifacts.tasks import Objects
from tokenkiln.config.plans import Job, RequestKind
from tokenkiln.util.errors import KilnError, choose


@dataclass(frozen=True)
class Prompt:
    input_ids: np.ndarray
    token_type_ids: np.ndarray | None
    continuations: list[np.ndarray]  # the answers or choices whose likelihood is asked for


class Conversation(msgspec.Struct, omit_defaults=True):
    """A prompt for a server that takes messages."""

    messages: Objects
    tools: Objects = []
    variables: dict[str, Any] = {}


def write_prompts(folder: Path, sequences: Sequence[np.ndarray], counts: Sequence[int], type_id: int | None) -> None:
    """`sequences` holds each prompt followed by its continuations; `counts` says how many belong to each item."""
    ids = np.concatenate(sequences).astype("<u4")
    (folder / "ids.bin").write_bytes(ids.tobytes())
    (folder / "offsets.bin").write_bytes(np.cumsum([0, *map(len, sequences)], dtype="<i8").tobytes())
    (folder / "items.bin").write_bytes(np.cumsum([0, *counts], dtype="<i8").tobytes())
    if type_id is not None:
        (folder / "token_type_ids.bin").write_bytes(np.full(len(ids), type_id, "u1").tobytes())


class PromptsManifest(Manifest, kw_only=True, omit_defaults=True):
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
    tokenizer: str  # its fingerprint. Empty if the prompts are conversations, and not ids
    warnings: list[str] = []  # of what the model is not given
    jobs: list[tuple[int, Job]] = []  # for a task of lm-eval's: how many prompts in a row have each job


class Prompts(Artifact[PromptsManifest]):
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
        return list(self.lines("messages.jsonl", Conversation))

    def pad(self, indices: Sequence[int], padding_side: str = "left") -> dict[str, np.ndarray]:
        """`input_ids`, `attention_mask` and, if the tokenizer gives them, `token_type_ids`, as int64 matrices."""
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
