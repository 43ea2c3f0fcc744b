"""`tokenkiln verify`: checks each artifact on its own, and against those that it was made from."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.folder import MANIFEST, Artifact
from tokenkiln.artifacts.packed import SPLITS, Packed
from tokenkiln.artifacts.prompts import Prompts
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import say

Check = Callable[[Any, Path], Iterator[str]]  # an artifact and data/ → its faults


def _present(path: Path, kind: Any = Artifact) -> Any:
    """After a partial pull, what is absent cannot be compared with. What is damaged is reported in its own turn."""
    try:
        return kind(path, verify=False)
    except KilnError:
        return None


def _check_formatted(examples: Examples, data: Path) -> Iterator[str]:
    offsets, tokenizer = examples.offsets, _present(data / "tokenizer")
    lengths_agree = len(offsets) - 1 == len(examples) == len(examples.rows) and offsets[-1] == len(
        examples.tokens
    ) == len(examples.mask)
    if not lengths_agree or offsets[0] != 0 or (np.diff(offsets) <= 0).any():
        yield "its tokens, masks and offsets disagree in length"
        return
    if (
        examples.mask.max() > 1
        or examples.mask[offsets[:-1]].any()
        or not np.maximum.reduceat(examples.mask, offsets[:-1]).all()
    ):
        yield "a mask is not 0 or 1, starts with a target or has none"
    if tokenizer and examples.tokens.max() >= tokenizer.manifest["vocab_size"]:
        yield "an id lies outside the vocabulary"
    if tokenizer and tokenizer.manifest["fingerprint"] != examples.manifest["tokenizer"]:
        yield "it was made with another tokenizer than data/tokenizer"


def _check_packed(packed: Packed, data: Path) -> Iterator[str]:
    sources = [_present(data / "formatted" / source["name"], Examples) for source in packed.manifest["sources"]]
    for number, source in enumerate(packed.manifest["sources"]):
        if sources[number] and sources[number].tokens_hash != source["tokens_hash"]:
            sources[number] = None
            yield f"it was packed from other tokens than data/formatted/{source['name']}"
    for split in SPLITS:
        tokens, mask, index = packed.tokens(split), packed.mask(split), packed.index(split)
        starts, ends, width = index["start"], index["start"] + index["length"], packed.manifest["seq_len"]
        if len(tokens) != len(mask) or ends.max(initial=0) > len(tokens) or (starts[1:] < ends[:-1]).any():
            yield f"the tokens, masks and index of {split} disagree"
            continue
        if tokens.max(initial=0) >= packed.manifest["vocab_size"] or mask.max(initial=0) > 1:
            yield f"{split} has an id outside the vocabulary, or a mask that is not 0 or 1"
        if packed.manifest["strategy"] == "best_fit" and (starts // width != (ends - 1) // width).any():
            yield f"an example of {split} is split between rows"
        targets = 0
        for number, example, start, length in index.tolist():
            span = slice(start, start + length)
            targets += int(np.count_nonzero(mask[span]))
            original = sources[number] and sources[number][example]
            if original and not (
                np.array_equal(tokens[span], original.tokens[:length])
                and np.array_equal(mask[span], original.mask[:length])
            ):
                yield f"{split} differs from row {original.row} of {packed.manifest['sources'][number]['name']}"
                break
        else:
            if targets != np.count_nonzero(mask):
                yield f"padding in {split} is marked as a target"


def _check_logits(logits: TeacherLogits, data: Path) -> Iterator[str]:
    examples = _present(data / "formatted" / logits.path.name, Examples)
    packed, tokenizer = _present(data / "packed"), _present(data / "tokenizer")
    if examples is not None:
        logits.require_tokens(examples.tokens_hash)
    for source in packed.manifest["sources"] if packed else ():
        if source["name"] == logits.path.name:
            logits.require_tokens(source["tokens_hash"])
    first = 0
    for number, entry in enumerate(logits.manifest["shards"]):
        shard = logits.shard(number)
        arrays, logprobs = shard.arrays, shard.logprobs()
        ends, rows = np.cumsum(arrays["counts"], dtype=np.int64), np.diff(arrays["row_offsets"].astype(np.int64))
        if not (
            len(rows) == entry["examples"]
            and rows.sum() == len(ends)
            and ends[-1] == len(arrays["ids"]) == len(logprobs)
            and all(len(arrays[name]) == len(ends) for name in ("logsumexp", "actual") if name in arrays)
        ):
            yield f"the arrays of {entry['file']} disagree in length"
            continue
        if tokenizer and arrays["ids"].max() >= tokenizer.manifest["vocab_size"]:
            yield f"{entry['file']} has an id outside the vocabulary"
        rising = np.delete(logprobs[1:] > logprobs[:-1], ends[:-1] - 1).any()
        if rising or not (np.add.reduceat(np.exp(logprobs), ends - arrays["counts"]) <= 1.02).all():
            yield f"{entry['file']} has a row that is not a ranked distribution"
        chosen = range(first, first := first + entry["examples"])
        if examples and rows.tolist() != [len(logits.row_positions(examples[i].mask)) for i in chosen]:
            yield f"{entry['file']} does not have one row for each target"


def _check_prompts(prompts: Prompts, data: Path) -> Iterator[str]:
    if not prompts.private and sum(len(prompt.input_ids) for prompt in prompts) != prompts.manifest["total"]:
        yield "its ids and offsets disagree in length"


_KINDS: dict[str, tuple[Any, Check | None]] = {
    "tokenizer": (Artifact, None),
    "raw/*": (Artifact, None),
    "formatted/*": (Examples, _check_formatted),
    "tasks/*": (Artifact, None),
    "packed": (Packed, _check_packed),
    "logits/*/*": (TeacherLogits, _check_logits),
    "prompts/*/*": (Prompts, _check_prompts),
    "predictions/*/*": (Artifact, None),
    "eval/*/*": (Artifact, None),
    "students/*": (Artifact, None),
    "report": (Artifact, None),
}


def _faults(path: Path, kind: Any, check: Check | None, root: Path, recompute: int) -> Iterator[str]:
    try:
        if not (path / MANIFEST).exists():
            yield "it has no manifest, so it is incomplete"
            return
        artifact = kind(path)
        artifact.check()
        if check:
            yield from check(artifact, root / "data")
        if recompute and kind is TeacherLogits and len(artifact):
            from tokenkiln.commands.recompute import recompute_sample

            yield from recompute_sample(root, artifact, recompute)
    except KilnError as error:
        yield str(error)


def verify_workspace(root: Path, recompute: int) -> bool:
    checked = faulty = 0
    for pattern, (kind, check) in _KINDS.items():
        for path in sorted(path for path in (root / "data").glob(pattern) if path.is_dir() and any(path.iterdir())):
            faults = list(_faults(path, kind, check, root, recompute))
            for fault in faults:
                say(f"FAULT {path.relative_to(root)}: {fault}")
            checked, faulty = checked + 1, faulty + bool(faults)
    if not checked:
        raise KilnError("there are no artifacts to verify. Run `dvc repro`, or `dvc pull`.")
    say(f"verify: {checked} artifacts checked, {faulty} with faults")
    return not faulty
