"""Cut a source into shards at boundaries that its content decides, so that an edit disturbs only nearby shards."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from xxhash import xxh3_128_digest

from tokenkiln.core.boundaries import boundaries
from tokenkiln.distill.plans import TeacherPlan
from tokenkiln.distill.shard_parts import ShardInput
from tokenkiln.preparation.records import Examples

# Every shard's name holds this. Raise it, with the stage's version, only if stored shards must be computed again.
SHARD_VERSION = 1

# A shard's results are held in memory until it is written.
_MAX_TOKENS, _MAX_ENTRIES = 2**18, 2**25

EXAMPLE_KEYS, EXAMPLE_KEY = "examples.bin", np.dtype("S16")  # the file beside the shards, and one of its entries

Span = tuple[int, int]  # a shard's first example, and the one after its last


def covered(examples: Examples, plan: TeacherPlan) -> int:
    """Return how many of a source's first examples the teacher scores under its `limit`."""
    return int(np.searchsorted(examples.rows, plan.limit, side="right")) if plan.limit else len(examples)


def salt_of(plan: TeacherPlan, vocab_size: int) -> bytes:
    """Hash the teacher and its settings for its shards' names. Add a new setting only when it is not at its default."""
    model, storing = plan.model, plan.storing
    stored = {
        "top_k": storing.top_k,
        "min_prob": storing.min_prob,
        "temperature": storing.temperature,
        "positions": storing.positions,
        "store_dtype": storing.store_dtype,
    }
    return model.shard_salt(SHARD_VERSION, [stored, vocab_size])


def spans(examples: Examples, plan: TeacherPlan, vocab_size: int) -> Iterator[Span]:
    """Yield the range of examples in each shard. A shard that would take too much memory is cut further."""
    offsets, most = examples.offsets, min(_MAX_TOKENS, _MAX_ENTRIES // min(plan.storing.top_k, vocab_size))
    for first, last in pairwise(boundaries(examples.groups[: covered(examples, plan)], plan.shard_rows)):
        while first < last:
            fitting = int(np.searchsorted(offsets, offsets[first] + most, side="right")) - 1
            end = min(max(fitting, first + 1), last, first + 4 * plan.shard_rows)
            yield first, end
            first = end


def example_keys(examples: Examples, count: int) -> np.ndarray:
    """Return a hash of each of the first examples' tokens and mask, by which it is found in any stored shard."""
    tokens, mask, spans = examples.tokens, examples.mask, pairwise(examples.offsets[: count + 1].tolist())
    keys = (xxh3_128_digest(tokens[start:end].tobytes() + mask[start:end].tobytes()) for start, end in spans)
    return np.frombuffer(b"".join(keys), EXAMPLE_KEY)


class Sharder:
    """A namer of one source's shards. Their tokens are hashed once, however many salts are tried."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self._hashes: dict[Span, bytes] = {}

    def _arrays(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        examples, offsets = self._examples, self._examples.offsets
        tokens = slice(offsets[first], offsets[end])
        return examples.tokens[tokens], examples.mask[tokens], offsets[first : end + 1] - offsets[first]

    def name(self, span: Span, salt: bytes) -> str:
        """Return the file name of the shard with these examples, under a salt from `salt_of`."""
        if span not in self._hashes:
            self._hashes[span] = b"".join(hashlib.sha256(array.data).digest() for array in self._arrays(*span))
        return f"{hashlib.sha256(salt + self._hashes[span]).hexdigest()[:32]}.safetensors"

    def input_for(self, span: Span, salt: bytes) -> ShardInput:
        """Return the input for the shard with these examples."""
        return ShardInput(self.name(span, salt), *self._arrays(*span), self._examples.rows[slice(*span)])


def part_of(shard_input: ShardInput, chosen: np.ndarray) -> ShardInput:
    """Return the input for some of a shard's examples. `chosen` is true for each of those."""
    lengths = np.diff(shard_input.offsets)
    name, kept = (
        hashlib.sha256(shard_input.file.encode() + chosen.tobytes()).hexdigest()[:32],
        np.repeat(chosen, lengths),
    )
    offsets = np.append(0, np.cumsum(lengths[chosen]))
    return ShardInput(
        f"{name}.safetensors", shard_input.tokens[kept], shard_input.mask[kept], offsets, shard_input.rows[chosen]
    )


def shards(examples: Examples, plan: TeacherPlan, vocab_size: int) -> Iterator[ShardInput]:
    """Yield the input of each shard of a source."""
    sharder, salt = Sharder(examples), salt_of(plan, vocab_size)
    return (sharder.input_for(span, salt) for span in spans(examples, plan, vocab_size))
