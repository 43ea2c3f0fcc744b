"""Predictions from a server that takes messages."""

from collections.abc import Iterator

from tokenkiln.artifacts.folder import json_lines
from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.prompts import Conversation, Prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import PredictPlan
from tokenkiln.evaluation.predicting import sample_seed
from tokenkiln.rows.formats.samples import Chat
from tokenkiln.stages.predict.journal import Journal
from tokenkiln.stages.predict.wanted import Query, by_job
from tokenkiln.util.errors import KilnError


def from_messages(
    plan: PredictPlan, site: Site, prompts: Prompts, waiting: list[Query], journal: Journal
) -> Iterator[tuple[int, Prediction]]:
    from tokenkiln.engines.chat import ChatServers

    assert plan.weights
    conversations = prompts.conversations()
    for job, group in by_job(waiting):
        questions = (_question(conversations[each.prompt], plan.seed, each.sample) for each in group)
        with ChatServers(plan.weights, site, job.sampling, job.max_new_tokens, job.stop, {}) as servers:
            servers.setup.report(f"predict {plan.model}-{plan.task}")
            journal.note_setup(servers.setup)
            for number, reply in servers.answer(questions):
                if reply.ended == "too_long" and plan.too_long != "wrong":
                    advice = f", or set tasks.{plan.task}.too_long: wrong to count it as wrong" if plan.job else ""
                    raise KilnError(
                        f"tasks.{plan.task}: the server of {plan.model} refuses prompt {group[number].prompt + 1} as "
                        f"too long for its context. Shorten it or max_new_tokens{advice}."
                    )
                calls = [call["function"] for call in reply.message.get("tool_calls", ())]
                yield (
                    group[number].index,
                    Prediction(text=reply.message["content"], ended=reply.ended, calls=calls or None),
                )


def _question(conversation: Conversation, seed: int, sample: int) -> tuple[Chat, int]:
    chat = Chat(conversation.messages, conversation.tools or None, conversation.variables)
    return chat, sample_seed(seed, json_lines([conversation]), sample)
