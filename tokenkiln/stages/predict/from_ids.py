"""Predictions for tokenized prompts, from an engine or from the user's own generator."""

from tokenkiln.artifacts.folder import AnyArtifact, json_lines
from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.probe import Probe
from tokenkiln.artifacts.prompts import Prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import Job, PredictPlan
from tokenkiln.engines.base import Engine, GenerationPrompt, Setup
from tokenkiln.engines.endings import Endings, model_ends, own_ends
from tokenkiln.engines.opening import open_engine
from tokenkiln.evaluation import predicting
from tokenkiln.rows.formats.samples import Chat
from tokenkiln.stages.predict.custom import generate_with, open_generator
from tokenkiln.stages.predict.wanted import Query, by_job
from tokenkiln.tokenization.resolve import resolve_tokenizer
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError


class Predictor:
    """Makes one task's predictions with the model's engine, or with the user's own generator."""

    def __init__(self, plan: PredictPlan, site: Site, prompts: Prompts) -> None:
        self._plan, self._site, self._prompts, self._for_lm_eval = plan, site, prompts, plan.job is None
        self.setup: Setup | None = None  # of the engine, once it has started
        self._tokenizer = resolve_tokenizer(plan.tokenizer, site) if prompts.manifest.tokenizer else None
        self._chats = [] if self._tokenizer else prompts.conversations()
        if self._tokenizer and self._tokenizer.fingerprint != prompts.manifest.tokenizer:
            raise KilnError(f"{prompts.path} was made with another tokenizer. Run `dvc repro --force` on its stage.")
        self._ends = own_ends(plan.weights, plan.tokenizer, site) if plan.weights else []
        if plan.weights and plan.weights.output and self._for_lm_eval:  # as lm-eval would, given a student's folder
            student = AnyArtifact(site.input(*plan.weights.output))
            student.check("model/generation_config.json")
            self._ends = model_ends(student.path / "model")

    def predict(self, waiting: list[Query], probes: list[Probe]) -> predicting.Numbered:
        """Yield each query's index with its prediction. A server must agree with `probes`."""
        for_engine = []
        for job, group in by_job(waiting):
            if self._plan.generator and job.kind == "generate":
                yield from ((group[i].index, prediction) for i, prediction in self._with_generator(job, group))
            else:
                for_engine += group
        if for_engine:
            yield from self._with_engine(for_engine, probes)

    def _endings(self, job: Job, tokenizer: Tokenizer) -> Endings:
        terminators = self._prompts.manifest.terminators
        return Endings(tokenizer, job.max_new_tokens, job.stop, terminators, self._ends, self._for_lm_eval)

    def _generation_prompt(self, query: Query) -> GenerationPrompt:
        if self._tokenizer:
            ids = self._prompts[query.prompt].input_ids
            return GenerationPrompt(ids, None, predicting.sample_seed(self._plan.seed, ids.tobytes(), query.sample))
        stored = self._chats[query.prompt]
        chat = Chat(stored.messages, stored.tools or None, stored.variables)
        return GenerationPrompt(None, chat, predicting.sample_seed(self._plan.seed, json_lines([stored]), query.sample))

    def _with_generator(self, job: Job, group: list[Query]) -> predicting.Numbered:
        plan, site, key = self._plan, self._site, f"models.{self._plan.model}"
        assert self._tokenizer
        with open_generator(key, plan.generator or {}, site) as generator:
            yield from generate_with(
                key,
                generator,
                site,
                [self._prompts[query.prompt].input_ids for query in group],
                self._tokenizer,
                self._endings(job, self._tokenizer),
                job=job,
                seeds=[self._generation_prompt(query).seed for query in group],
                model_path=site.locate_model(plan.weights.origin) if plan.weights else None,
            )

    def _with_engine(self, waiting: list[Query], probes: list[Probe]) -> predicting.Numbered:
        plan = self._plan
        if not plan.weights:
            raise KilnError(f"models.{plan.model}: tasks.{plan.task} needs likelihoods, and so a repo or a path.")
        with open_engine(plan.weights, self._site, self._tokenizer) as engine:
            window = predicting.window_for(engine, plan.window, f"tasks.{plan.task}.window")
            overlong = self._overlong(engine, waiting) if self._tokenizer else set()
            if plan.too_long != "truncate":
                yield from ((index, Prediction(ended="too_long")) for index in sorted(overlong))
                waiting = [query for query in waiting if query.index not in overlong]
            self.setup = engine.start(earlier=probes)
            self.setup.report(f"predict {plan.model}-{plan.task}")
            if self._tokenizer:
                engine.require_known_ids(int(self._prompts.array("ids.bin", "<u4").max()))
            for job, group in by_job(waiting):
                for number, prediction in self._do_job(engine, job, group, window):
                    if prediction.ended == "too_long" and plan.too_long != "wrong":
                        raise self._refused_by_server(group[number])
                    prediction.truncated = group[number].index in overlong
                    yield group[number].index, prediction

    def _do_job(self, engine: Engine, job: Job, group: list[Query], window: int) -> predicting.Numbered:
        tokenizer = self._tokenizer
        if job.kind == "generate":
            endings, truncate = self._endings(job, tokenizer) if tokenizer else None, self._plan.too_long == "truncate"
            return predicting.generations(engine, list(map(self._generation_prompt, group)), job, endings, truncate)
        assert tokenizer
        prompts = [self._prompts[query.prompt] for query in group]
        if job.kind == "likelihood":
            return predicting.likelihoods(engine, prompts, tokenizer)
        return predicting.rolling(engine, prompts, window)

    def _refused_by_server(self, query: Query) -> KilnError:
        plan = self._plan
        advice = f", or set tasks.{plan.task}.too_long: wrong to count it as wrong" if plan.job else ""
        return KilnError(
            f"tasks.{plan.task}: the server of {plan.model} refuses prompt {query.prompt + 1} as too long for its "
            f"context. Shorten it or max_new_tokens{advice}."
        )

    def _overlong(self, engine: Engine, waiting: list[Query]) -> set[int]:
        plan = self._plan

        def needed(each: Query) -> int:
            return predicting.positions_needed(
                engine, each.job, self._prompts[each.prompt], plan.too_long == "truncate"
            )

        overlong = [each for each in waiting if needed(each) > engine.context]
        if overlong and plan.too_long == "error":
            unit, count = "prompt" if self._for_lm_eval else "item", len({each.prompt for each in overlong})
            advice = (
                "truncate to cut their start as lm-eval does" if self._for_lm_eval else "wrong to count them as wrong"
            )
            raise KilnError(
                f"tasks.{plan.task}: {unit} {overlong[0].prompt + 1} has {needed(overlong[0]):,} tokens, and the "
                f"context of {plan.model} is {engine.context:,} ({count:,} {unit}s are too long). Shorten them, or "
                f"set tasks.{plan.task}.too_long: {advice}{engine.longer_context}."
            )
        return {each.index for each in overlong}
