"""Make the data of one on-policy round: the student answers its sources' prompts, and teachers score those very tokens.

A prompt is an example up to its last trained turn. A round's samples are stored as a source's examples are, and scored
by the `logits` stage's own code, in a folder under data/.work from which a killed round resumes.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from tokenkiln.chat.codec import ChatCodec
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.turn_tokens import end_of_turn_ids
from tokenkiln.core.artifact import write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.terminal import counted, progress, say
from tokenkiln.distill.logits import store_logits
from tokenkiln.distill.sample_view import last_turn_start, render_samples
from tokenkiln.models import resident
from tokenkiln.models.config import TokenLimit
from tokenkiln.models.endings import Endings
from tokenkiln.models.engine import TokenEngine
from tokenkiln.models.inference.requests import SamplingParams
from tokenkiln.models.journal import Journal, Keyed
from tokenkiln.models.open import open_engine
from tokenkiln.preparation.corpus import Corpus
from tokenkiln.preparation.records import Block, Examples, PackedData, example_writer, token_dtype
from tokenkiln.training.config import OnPolicyConfig, TrainPlan
from tokenkiln.training.launch import USUAL_SEED
from tokenkiln.training.mix import Mix
from tokenkiln.training.records import Round
from tokenkiln.training.student import starting_end_ids

_AT_ONCE = 16384  # prompts that the engine gets in one call
_NO_LIMIT = TokenLimit(2**31, 2**31)  # so that a sample is `finished` only if it has ended by itself


class _Sample(Keyed):
    tokens: list[int]
    is_cut_off: bool


@dataclass(frozen=True)
class _Prompt:
    """One sample to draw, after the first tokens of one of a source's examples."""

    example: int
    tokens: np.ndarray
    key: str

    @property
    def seed(self) -> int:
        return int(self.key[:15], 16)


class RoundMaker:
    """A maker of the data for the last of a plan's rounds. The plan's model is the student as the round starts."""

    def __init__(self, plan: TrainPlan, ctx: RunContext, data: PackedData, folder: Path) -> None:
        assert plan.training.on_policy
        assert plan.rounds
        self._plan, self._ctx, self._data, self._rounds = plan, ctx, data, plan.rounds
        self._settings: OnPolicyConfig = plan.training.on_policy
        self._label = f"train {plan.student}: round {self._settings.rounds}"
        self._in_folder, self._tokenizer = replace(ctx, scratch=folder), Tokenizer(ctx.input("tokenizer"))
        self._sources = {each.name: Examples(ctx.input("formatted", each.name)) for each in data.manifest.sources}

    def make(self) -> tuple[Mix, dict[str, Path], Round]:
        """Return the round's training data, the folder of each source's teacher distributions, and its figures."""
        prompts = {source: own for source in self._rounds.scorers if (own := self._prompts(source))}
        if not prompts:
            raise KilnError(f"students.{self._plan.student}.on_policy: none of its training examples has a teacher.")
        with Journal(self._in_folder.output("samples.jsonl"), _Sample) as journal:
            self._draw([prompt for own in prompts.values() for prompt in own if prompt.key not in journal], journal)
            samples = {source: self._store(source, own, journal) for source, own in prompts.items()}
            drawn = (journal[prompt.key] for own in prompts.values() for prompt in own)
            lengths, is_cut_off = np.array([(len(sample.tokens), sample.is_cut_off) for sample in drawn]).T
        figures = Round(
            len(lengths), round(float(lengths.mean()), 2), int(lengths.max()), round(float(is_cut_off.mean()), 4)
        )
        size = f"{counted(figures.samples, 'sample')} of {figures.mean_tokens:.0f} tokens"
        say(f"{self._label}: {size}, {figures.cut_off:.0%} cut off")
        logits = {}
        with resident.keeping_models():
            for source in sorted(samples, key=lambda source: self._rounds.scorers[source].teacher):
                logits[source] = self._score(source, samples[source], prompts[source])
        resident.unload()
        return self._mixed(samples), logits, figures

    def _prompts(self, source: str) -> list[_Prompt]:
        """List `n` samples for each of a source's distinct prompts, for each pass that its weight asks for."""
        index, examples = self._data.index("train"), self._sources[source]
        entries = index[index["source"] == list(self._sources).index(source)]
        salt = [self._plan.training.args.get("seed", USUAL_SEED), self._settings.rounds]
        prompts: dict[str, _Prompt] = {}
        for number, passes in sorted(Counter(entries["example"].tolist()).items()):
            example = examples[number]
            tokens = example.tokens[: last_turn_start(example.mask)]
            if len(tokens) >= self._data.manifest.seq_len:  # it was truncated, or lies across two sequences
                continue
            content = xxh3_128_hexdigest(tokens.tobytes())
            for count in range(passes * self._settings.n):
                key = digest([salt, content, count])[:32]
                prompts.setdefault(key, _Prompt(number, tokens, key))
        return list(prompts.values())

    def _draw(self, prompts: list[_Prompt], journal: Journal[_Sample]) -> None:
        """Have the student answer these prompts. Each sample is saved as soon as it ends."""
        if not prompts:
            return
        plan, tokenizer, settings = self._plan, self._tokenizer, self._settings
        codec, terminators = ChatCodec(tokenizer, plan.template), end_of_turn_ids(tokenizer, plan.template)
        stops, ends = sorted(codec.stop_strings()), [*starting_end_ids(plan, self._ctx), tokenizer.eos_id]
        endings = Endings(tokenizer, codec.reader, _NO_LIMIT, [], stops, [*terminators, *ends])
        stopping = replace(endings.stopping(None), max_new_tokens=settings.max_new_tokens)
        usual_end = next(
            (token for token in terminators if tokenizer.markup[token] in codec.profile().terminators), None
        )
        resident.unload()
        with (
            open_engine(plan.model, self._ctx, tokenizer) as engine,
            progress(self._label, len(prompts), "samples") as advance,
        ):
            assert isinstance(engine, TokenEngine)
            engine.start()
            for first in range(0, len(prompts), _AT_ONCE):
                block = prompts[first : first + _AT_ONCE]
                sampling = SamplingParams(
                    settings.temperature, settings.top_p, settings.top_k, [each.seed for each in block]
                )
                ids = [prompt.tokens.astype(np.int64) for prompt in block]
                for number, tokens in engine.generate(
                    ids, stopping, tokenizer.vocab_size, sampling if settings.temperature else None
                ):
                    assert isinstance(tokens, list)
                    room = self._data.manifest.seq_len - len(ids[number])
                    has_ended = len(tokens) <= room and stopping.finished(tokens)
                    # The teacher's probability of ending goes to the template's terminator, so that is the label.
                    if has_ended and usual_end is not None and tokens[-1] in ends and tokens[-1] not in terminators:
                        tokens = [*tokens[:-1], usual_end]
                    journal.add(_Sample(key=block[number].key, tokens=tokens[:room], is_cut_off=not has_ended))
                    advance(1)
        resident.unload()

    def _name(self, source: str) -> str:
        """Name a source's samples, apart from the source itself and from another student's."""
        return f"{source}.{self._plan.student}.{self._settings.rounds}"

    def _store(self, source: str, prompts: list[_Prompt], journal: Journal[_Sample]) -> Examples:
        """Write a source's samples as examples."""
        dtype, rows = token_dtype(self._tokenizer.vocab_size), self._sources[source].rows
        with (
            write_artifact(self._in_folder, "formatted", self._name(source)) as draft,
            example_writer(draft.path, dtype) as out,
        ):
            for prompt in prompts:
                tokens = np.append(prompt.tokens, journal[prompt.key].tokens).astype("<u4")
                mask = (np.arange(len(tokens)) >= len(prompt.tokens)).astype(np.uint8)
                own, group = (np.array([xxh3_64_intdigest(ids.tobytes())], "<u8") for ids in (tokens, prompt.tokens))
                out.append(Block(tokens, mask, np.array([len(tokens)], "<i8"), rows[[prompt.example]], own, group))
            draft.manifest = out.manifest(self._sources[source].manifest.rows, self._tokenizer.fingerprint)
        return Examples(self._in_folder.output("formatted", self._name(source)))

    def _score(self, source: str, samples: Examples, prompts: list[_Prompt]) -> Path:
        """Have a source's teacher score its samples, unless it has done so before a kill. Return their folder."""
        plan = replace(self._rounds.scorers[source], source=self._name(source))
        folder = self._in_folder.output("logits", plan.teacher, plan.source)
        if not (folder / MANIFEST).exists():
            origins = [prompt.example for prompt in prompts]
            store_logits(plan, self._in_folder, partial(render_samples, self._sources[source], samples, origins))
        return folder

    def _mixed(self, samples: dict[str, Examples]) -> Mix:
        """Pack the samples with the examples of the sources that have no teacher, which keep their own answers."""
        corpus, index = Corpus(self._sources | samples), self._data.index("train")
        chosen = []
        for number, source in enumerate(self._sources):
            if source in samples:
                chosen.append(np.arange(corpus.firsts[number], corpus.firsts[number + 1]))
            elif source not in self._rounds.scorers:
                own = index[index["source"] == number]
                corpus.length[corpus.firsts[number] + own["example"]] = own["length"]  # it may have been truncated
                chosen.append(np.sort(corpus.firsts[number] + own["example"]))
        splits = {"train": np.concatenate(chosen), "val": np.empty(0, np.int64)}
        return Mix.of(corpus, splits, corpus.names, self._rounds.pack, self._tokenizer)
