"""prompts/M/K: a task's prompts as one model's token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.config.plans import RequestKind
from tokenkiln.util.errors import choose


@dataclass(frozen=True)
class Prompt:
    input_ids: np.ndarray
    token_type_ids: np.ndarray | None
    continuations: list[np.ndarray]  # the answers or choices whose likelihood is asked for


def write_prompts(folder: Path, sequences: Sequence[np.ndarray], counts: Sequence[int], type_id: int | None) -> None:
    """`sequences` holds each prompt followed by its continuations; `counts` says how many belong to each item."""
    ids = np.concatenate(sequences).astype("<u4")
    (folder / "ids.bin").write_bytes(ids.tobytes())
    (folder / "offsets.bin").write_bytes(np.cumsum([0, *map(len, sequences)], dtype="<i8").tobytes())
    (folder / "items.bin").write_bytes(np.cumsum([0, *counts], dtype="<i8").tobytes())
    if type_id is not None:
        (folder / "token_type_ids.bin").write_bytes(np.full(len(ids), type_id, "u1").tobytes())


class PromptsManifest(Manifest, kw_only=True):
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
    tokenizer: str  # its fingerprint


class Prompts(Artifact[PromptsManifest]):
    manifest_type = PromptsManifest

    def __len__(self) -> int:
        return self.manifest.count

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Prompt:
        index = range(len(self))[index]
        ids, offsets = self.array("ids.bin", "<u4"), self.array("offsets.bin", "<i8")
        first, end = self.array("items.bin", "<i8")[index : index + 2]
        spans = [slice(offsets[i], offsets[i + 1]) for i in range(first, end)]
        types = self.array("token_type_ids.bin", "u1")[spans[0]] if self.manifest.token_type_ids else None
        return Prompt(ids[spans[0]], types, [ids[span] for span in spans[1:]])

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
