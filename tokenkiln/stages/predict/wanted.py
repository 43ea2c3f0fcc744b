"""The predictions that a task needs: one for each prompt, or one for each of its samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenkiln.artifacts.prompts import Prompts
from tokenkiln.config.plans import Job, PredictPlan


@dataclass(frozen=True, slots=True)
class Query:
    index: int  # its line in predictions.jsonl
    prompt: int
    sample: int
    job: Job


def all_wanted(plan: PredictPlan, prompts: Prompts) -> list[Query]:
    runs = [(len(prompts), plan.job)] if plan.job else prompts.manifest.jobs
    jobs = [job for count, job in runs for _ in range(count)]
    each = [(prompt, sample, job) for prompt, job in enumerate(jobs) for sample in range(job.samples)]
    return [Query(index, *parts) for index, parts in enumerate(each)]


def by_job(wanted: Sequence[Query]) -> list[tuple[Job, list[Query]]]:
    groups: dict[str, list[Query]] = {}
    for each in wanted:
        groups.setdefault(repr(each.job), []).append(each)
    return [(group[0].job, group) for group in groups.values()]
