"""Predictions for tokenized prompts, from an engine or from the user's own generator."""

from collections.abc import Iterator

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.prompts import Prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.students import TrainedStudent
from tokenkiln.config.plans import Job, PredictPlan
from tokenkiln.engines.base import Engine
from tokenkiln.engines.endings import Endings, model_ends, own_ends
from tokenkiln.evaluation import predicting
from tokenkiln.stages.predict.custom import generate_with, open_generator
from tokenkiln.stages.predict.journal import Journal
from tokenkiln.stages.predict.wanted import Query, by_job
from tokenkiln.tokenization.resolve import resolve_tokenizer
from tokenkiln.util.errors import KilnError


class FromIds:
    def __init__(self, plan: PredictPlan, site: Site, prompts: Prompts, student: TrainedStudent | None) -> None:
        self._plan, self._site, self._prompts = plan, site, prompts
        self._tokenizer, self._for_lm_eval = resolve_tokenizer(plan.tokenizer, site), plan.job is None
        if self._tokenizer.fingerprint != prompts.manifest.tokenizer:
            raise KilnError(f"{prompts.path} was made with another tokenizer. Run `dvc repro --force` on its stage.")
        self._ends = own_ends(plan.weights, plan.tokenizer, site) if plan.weights else []
        self._student = student
        if student and self._for_lm_eval:  # as lm-eval would, given that folder
            student.check("model/generation_config.json")
            self._ends = model_ends(student.path / "model")

    def predict(self, waiting: list[Query], journal: Journal) -> Iterator[tuple[int, Prediction]]:
        for_engine = []
        for job, group in by_job(waiting):
            if self._plan.generator and job.kind == "generate":
                yield from ((group[i].index, prediction) for i, prediction in self._with_generator(job, group))
            else:
                for_engine += group
        if for_engine:
            yield from self._with_engine(for_engine, journal)

    def _endings(self, job: Job) -> Endings:
        terminators = self._prompts.manifest.terminators
        return Endings(self._tokenizer, job.max_new_tokens, job.stop, terminators, self._ends, self._for_lm_eval)

    def _seeds(self, group: list[Query]) -> list[int]:
        ids = (self._prompts[each.prompt].input_ids.tobytes() for each in group)
        return [predicting.sample_seed(self._plan.seed, own, each.sample) for own, each in zip(ids, group, strict=True)]

    def _with_generator(self, job: Job, group: list[Query]) -> predicting.Numbered:
        plan, site, key = self._plan, self._site, f"models.{self._plan.model}"
        with open_generator(key, plan.generator or {}, site) as generator:
            yield from generate_with(
                key,
                generator,
                site,
                [self._prompts[each.prompt].input_ids for each in group],
                self._tokenizer,
                self._endings(job),
                job=job,
                seeds=self._seeds(group),
                model_path=site.locate_model(plan.weights.origin) if plan.weights else None,
            )

    def _with_engine(self, waiting: list[Query], journal: Journal) -> Iterator[tuple[int, Prediction]]:
        from tokenkiln.engines.opening import open_engine

        plan, truncate = self._plan, self._plan.too_long == "truncate"
        if not plan.weights:
            raise KilnError(f"models.{plan.model}: tasks.{plan.task} needs likelihoods, and so a repo or a path.")
        with open_engine(plan.weights, self._site, self._tokenizer, self._student) as engine:
            window = predicting.window_for(engine, plan.window, f"tasks.{plan.task}.window")
            overlong = self._overlong(engine, waiting)
            if not truncate:
                yield from ((index, Prediction(ended="too_long")) for index in sorted(overlong))
                waiting = [each for each in waiting if each.index not in overlong]
            setup = engine.start(earlier=[journal.setup.probe] if journal.setup and journal.setup.probe else [])
            setup.report(f"predict {plan.model}-{plan.task}")
            journal.note_setup(setup)
            engine.require_known_ids(int(self._prompts.array("ids.bin", "<u4").max()))
            for job, group in by_job(waiting):
                chosen = [self._prompts[each.prompt] for each in group]
                if job.kind == "generate":
                    seeds, size = self._seeds(group), self._tokenizer.vocab_size
                    results = predicting.generations(engine, chosen, job, seeds, self._endings(job), size, truncate)
                elif job.kind == "likelihood":
                    results = predicting.likelihoods(engine, chosen, self._tokenizer)
                else:
                    results = predicting.rolling(engine, chosen, window)
                for number, prediction in results:
                    prediction.truncated = group[number].index in overlong
                    yield group[number].index, prediction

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
