"""Has the model write the samples that are missing."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from tokenkiln.artifacts.generated import Answer
from tokenkiln.artifacts.probe import Probe
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import WriterPlan
from tokenkiln.engines.base import Engine, Setup, Stopping, draws_for
from tokenkiln.engines.chat import ChatServers
from tokenkiln.inference.requests import Draws
from tokenkiln.rows.formats.samples import Chat
from tokenkiln.stages.generate.questions import Asking, Questions
from tokenkiln.tokenization.chat.answers import read_answer

# Samples that an engine gets at once. They are many, since its batch runs empty at the end of each block.
# A Ray worker gives its results back only at the end, so it gets fewer.
_BLOCK, _RAY_BLOCK = 16384, 256


@dataclass(frozen=True)
class Wanted:
    asking: Asking
    number: int

    @property
    def key(self) -> str:
        return self.asking.keys[self.number]

    @property
    def seed(self) -> int:
        return self.asking.seeds[self.number]


@dataclass(frozen=True)
class _Block:
    """All that a worker on another machine needs, and the number by which the driver knows the rest."""

    number: int
    prompts: list[np.ndarray]
    draws: Draws | None


class Writer:
    def __init__(
        self, label: str, plan: WriterPlan, site: Site, questions: Questions, started: Callable[[Setup], None]
    ) -> None:
        self._label, self._plan, self._site, self._questions, self._started = label, plan, site, questions, started

    def write(self, wanted: Iterator[Wanted], probes: list[Probe], total: int) -> Iterator[Answer]:
        if self._questions.tokenizer:
            return self._from_ids(wanted, probes, total)
        return self._from_messages(wanted)

    def max_length(self) -> int:
        """Ask the model's servers how many tokens a prompt and its answer may have. Return 0 if they do not say."""
        if not self._questions.tokenizer:
            with self._chat_servers() as servers:
                return servers.max_length
        from tokenkiln.engines.opening import open_engine

        with open_engine(self._plan.model.deciding(), self._site, self._questions.tokenizer) as engine:
            return engine.context + 1

    def _chat_servers(self) -> ChatServers:
        plan, settings, sampling = self._plan.model, self._plan.writing, self._questions.sampling
        return ChatServers(plan, self._site, sampling, settings.max_new_tokens, settings.stop, settings.template_args)

    def _from_messages(self, wanted: Iterator[Wanted]) -> Iterator[Answer]:
        limit, keys = self._plan.writing.max_new_tokens, {}

        def questions() -> Iterator[tuple[Chat, int]]:
            for index, sample in enumerate(wanted):
                keys[index] = sample.key
                yield sample.asking.chat, sample.seed

        with self._chat_servers() as servers:
            servers.setup.report(self._label)
            self._started(servers.setup)
            for index, reply in servers.answer(questions()):
                tokens = limit if reply.ended == "max_new_tokens" else min(reply.tokens, limit)
                answer = Answer(key=keys.pop(index), message=reply.message, ended=reply.ended, tokens=tokens)
                if reply.ended == "context":
                    answer.max_length = servers.max_length
                yield answer

    def _from_ids(self, wanted: Iterator[Wanted], probes: list[Probe], total: int) -> Iterator[Answer]:
        from tokenkiln.engines.cluster import run_on_ray
        from tokenkiln.engines.opening import open_engine

        model, tokenizer, runtime = self._plan.model.deciding(), self._questions.tokenizer, self._site.runtime
        assert tokenizer
        stopping, on_ray = self._questions.endings.stopping, runtime.engine == "ray" and not model.serving
        too_long: list[Answer] = []
        members: dict[int, list[Wanted]] = {}
        with open_engine(model, self._site, tokenizer) as engine:
            size = min(_RAY_BLOCK, max(self._plan.writing.n, total // 8)) if on_ray else _BLOCK
            blocks = self._blocks(_fitting(wanted, engine.context, too_long), size, members)
            first = list(islice(blocks, 1))  # if no prompt fits, the model is not loaded
            if first and on_ray:
                job = partial(_block_job, stopping, tokenizer.vocab_size)
                results = run_on_ray(self._label, model, self._site, job, chain(first, blocks), _described)
                for block, outputs, setup in results:
                    self._started(setup)
                    samples = members.pop(block.number)
                    yield from (self._answer(samples[index], tokens) for index, tokens in outputs)
            elif first:
                engine.start(earlier=probes).report(self._label)
                self._started(engine.setup)
                for block in chain(first, blocks):
                    samples = members.pop(block.number)
                    for index, tokens in _generate(stopping, tokenizer.vocab_size, engine, block):
                        yield self._answer(samples[index], tokens)
        yield from too_long

    def _blocks(self, wanted: Iterator[Wanted], size: int, members: dict[int, list[Wanted]]) -> Iterator[_Block]:
        size = max(size - size % self._plan.writing.n, self._plan.writing.n)  # a prompt's samples stay together
        for number, samples in enumerate(iter(lambda: list(islice(wanted, size)), [])):
            members[number] = samples
            draws = draws_for(self._questions.sampling, [sample.seed for sample in samples])
            yield _Block(number, [np.asarray(sample.asking.ids) for sample in samples], draws)

    def _answer(self, sample: Wanted, tokens: list[int]) -> Answer:
        questions, tools = self._questions, sample.asking.chat.tools
        read = questions.endings.read(tokens)
        habits = questions.renderer.habits(bool(tools)) if questions.renderer else None
        message, ended = read_answer(read.text or "", tools, habits), read.ended or "end_token"
        # What is left of its own markup would be trained as text.
        if (
            ended in ("end_token", "stop")
            and questions.tokenizer
            and questions.tokenizer.holds_control(message["content"])
        ):
            ended = "malformed"
        answer = Answer(key=sample.key, message=message, ended=ended, tokens=len(tokens))
        if ended == "context" and self._plan.model.serving:
            answer.max_length = len(np.asarray(sample.asking.ids)) + len(tokens)
        return answer


def _fitting(wanted: Iterable[Wanted], context: int, too_long: list[Answer]) -> Iterator[Wanted]:
    for sample in wanted:
        if len(np.asarray(sample.asking.ids)) <= context:
            yield sample
        else:
            too_long.append(Answer(key=sample.key, message={}, ended="too_long", tokens=0))


def _generate(stopping: Stopping, vocab_size: int, engine: Engine, block: _Block) -> Iterator[tuple[int, list[int]]]:
    engine.require_known_ids(max(int(prompt.max()) for prompt in block.prompts))
    return engine.generate(block.prompts, stopping, vocab_size, block.draws)


def _block_job(
    stopping: Stopping, vocab_size: int, engine: Engine, block: _Block
) -> Callable[[], list[tuple[int, list[int]]]]:
    outputs = list(_generate(stopping, vocab_size, engine, block))
    return lambda: outputs


def _described(block: _Block) -> str:
    return f"a block of {len(block.prompts)} samples"
