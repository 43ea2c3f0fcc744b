"""Store the log-probability that DPO's reference gives each answer, so that it is computed once.

Each is found by the starting model and the answer's tokens, under any student's name. It goes to a journal as it is
computed, and in the end to reference.jsonl in data/students/U, where later runs and teammates find it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_hexdigest

from tokenkiln.core.artifact import json_lines
from tokenkiln.core.context import RunContext
from tokenkiln.core.files import digest
from tokenkiln.core.result_cache import cached_results
from tokenkiln.core.retired import unfinished_work
from tokenkiln.core.terminal import counted, say
from tokenkiln.models.journal import Journal, Keyed, read_journal
from tokenkiln.preparation.records import SPLITS, PackedData
from tokenkiln.training.config import TrainPlan
from tokenkiln.training.records import REFERENCE, StudentManifest, TrainedStudent


class _Answer(Keyed):
    logprob: float


def _keys(data: PackedData, split: str) -> list[str]:
    streams = data.tokens(split), data.mask(split)
    return [
        xxh3_128_hexdigest(b"".join(stream[start : start + length].tobytes() for stream in streams))
        for _, _, start, length in data.index(split).tolist()
    ]


@dataclass(frozen=True)
class Reference:
    """The stored log-probabilities of one starting model. `keys` has that of each entry in each split."""

    model: str  # a hash of the starting model, and of the precision that it computes in
    journal: Path
    keys: dict[str, list[str]]

    @classmethod
    def gather(
        cls, plan: TrainPlan, ctx: RunContext, data: PackedData, earlier: TrainedStudent | None, dtype: str
    ) -> "Reference":
        """Put what any earlier run has computed for a student's pairs into the journal."""
        training, files = plan.training, earlier.manifest.files if earlier else {}
        weights = [file.sha256 for name, file in files.items() if name.startswith("model/")]
        precision = [dtype, training.quantize, *(bool(training.args.get(name)) for name in ("bf16", "fp16"))]
        is_rounded = training.lora is not None and dtype != "float32"  # trained weights stay float32
        start = [plan.model.deciding().key_parts, weights, data.manifest.tokenizer]  # a tokenizer may add tokens
        model = digest([start, precision, is_rounded])[:32]
        keys = {split: _keys(data, split) for split in SPLITS}
        reference = cls(model, ctx.work / "resume" / f"reference-{model}.jsonl", keys)
        with Journal(reference.journal, _Answer) as journal:
            wanted = {key for own in keys.values() for key in own}
            missing = {key for key in wanted if key not in journal}
            if not (ctx.dvc_run and ctx.dvc_run.repeats_work):
                journal.take(missing, _stored(model, plan.student, ctx))
        answers = counted(len(wanted), "answer")
        say(f"train {plan.student}: its reference is stored for {len(wanted) - len(missing):,} of {answers}")
        return reference

    def logprobs(self, split: str) -> np.ndarray:
        """Return each entry's log-probability, or NaN where that is still to be computed."""
        known = {answer.key: answer.logprob for _, answer in read_journal(self.journal, _Answer)}
        return np.array([known.get(key, np.nan) for key in self.keys[split]], np.float32)

    @contextmanager
    def keeping(self) -> Iterator[Callable[[str, int, float], None]]:
        """Yield a function that adds the log-probability of a split's entry to the journal."""
        with Journal(self.journal, _Answer) as journal:
            yield lambda split, entry, logprob: journal.add(_Answer(key=self.keys[split][entry], logprob=logprob))

    def write(self, folder: Path) -> None:
        """Store all log-probabilities in a student's draft."""
        with Journal(self.journal, _Answer) as journal:
            keys = dict.fromkeys(key for own in self.keys.values() for key in own)
            (folder / REFERENCE).write_bytes(json_lines(journal[key] for key in keys))

    def finish(self) -> None:
        """Delete from the journal what the student's artifact now holds."""
        with Journal(self.journal, _Answer) as journal:
            journal.remove(stored={key for own in self.keys.values() for key in own})


def _stored(model: str, student: str, ctx: RunContext) -> Iterator[_Answer]:
    for journal in unfinished_work(ctx, f"reference-{model}*.jsonl"):
        yield from (answer for _, answer in read_journal(journal, _Answer))
    for earlier in cached_results(ctx, ("students", student), StudentManifest):
        if earlier.manifest.reference == model:
            yield from earlier.lines(REFERENCE, _Answer, ctx.work)
