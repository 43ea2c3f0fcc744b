"""Write the request for a chat completion, in the dialect that the server turns out to speak."""

import re
from dataclasses import dataclass, replace

from tokenkiln.chat.messages import Message, with_call_ids
from tokenkiln.core.errors import KilnError
from tokenkiln.core.json_values import JsonObject, to_json_text
from tokenkiln.models.completions import GenerationPrompt
from tokenkiln.models.engine import GenerationSettings
from tokenkiln.models.http_errors import Complaint

_SENT_KEYS = ("role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content")
_MOST_STOPS = 4  # OpenAI accepts no more stop strings
_OPTIONAL = ("temperature", "top_p", "top_k", "seed", "stop", "logprobs", "top_logprobs")
_NOT_TAKEN = re.compile(
    r"unsupported|(not|n't) (be )?(support|allow|permit|accept|available)|unknown|unrecogni[sz]ed|unexpected|"
    r"extra.(forbidden|input|param|field|arg)|invalid|must be|deprecated",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Dialect:
    """What a server has shown that it refuses."""

    left_out: frozenset[str] = frozenset()
    limit_name: str = "max_tokens"
    refuses_room: bool = False  # the default limit for reasoning is above its own, which then applies

    def joined(self, other: "Dialect") -> "Dialect":
        """Return a dialect that avoids all that either one avoids."""
        limit_name = other.limit_name if self.limit_name == Dialect.limit_name else self.limit_name
        return Dialect(self.left_out | other.left_out, limit_name, self.refuses_room or other.refuses_room)


def request_body(
    prompt: GenerationPrompt, settings: GenerationSettings, extra: JsonObject, dialect: Dialect, reasons: bool
) -> JsonObject:
    """Return a request without its `model`. A model that `reasons` gets no stop strings, which could end a thought."""
    chat, sampling, limit = prompt.chat, settings.sampling, settings.limit.of(reasons)
    assert chat
    body: JsonObject = {
        "messages": _as_sent(chat.messages),
        "temperature": sampling.temperature or 0,
        "seed": prompt.seed % 2**31,
    }
    if sampling.temperature:
        body["top_p"] = sampling.top_p
    if sampling.top_k:  # no part of OpenAI's API, so it is sent only when asked for
        body["top_k"] = sampling.top_k
    if settings.stop and not reasons:
        body["stop"] = list(settings.stop[:_MOST_STOPS])
    if not (dialect.refuses_room and limit > settings.limit.plain):
        body[dialect.limit_name] = limit
    if settings.alternatives and dialect.left_out.isdisjoint(("logprobs", "top_logprobs")):
        body |= {"logprobs": True, "top_logprobs": settings.alternatives}
    if chat.tools:
        body["tools"] = [tool if "function" in tool else {"type": "function", "function": tool} for tool in chat.tools]
    body = {name: value for name, value in body.items() if name not in dialect.left_out} | extra
    if chat.variables:
        body["chat_template_kwargs"] = (extra.get("chat_template_kwargs") or {}) | chat.variables
    return body


def _as_sent(messages: list[Message]) -> list[Message]:
    sent = [{key: message[key] for key in _SENT_KEYS if key in message} for message in with_call_ids(messages)]
    for message in sent:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
    return sent


def _with_text_arguments(function: JsonObject) -> JsonObject:
    return function | {"arguments": to_json_text(function["arguments"])}


def adapt(
    dialect: Dialect, body: JsonObject, complaint: Complaint, settings: GenerationSettings, own_keys: dict[str, str]
) -> Dialect | None:
    """Return a dialect that avoids the server's complaint about `body`, or None if the complaint is about the row.

    `own_keys` has the key of params.yaml for each field that the user has set. Those are never left out.
    """
    blamed = _blamed_fields(complaint, body)
    for name in blamed:
        if name in own_keys:
            raise KilnError(f"{own_keys[name]}: the server refuses it ({complaint}). Change it, or remove it.")
    # Providers word this refusal in many ways, and a judge can do without.
    if (
        settings.alternatives
        and "logprobs" in body.keys() - own_keys.keys()
        and "logprobs" in complaint.message.lower()
    ):
        blamed.append("logprobs")
    if optional := frozenset(blamed) & frozenset(_OPTIONAL):
        return replace(dialect, left_out=dialect.left_out | optional)
    if "max_tokens" in body and (
        "max_completion_tokens" in complaint.message or ("max_tokens" in blamed and "unsupported" in complaint.code)
    ):
        return replace(dialect, limit_name="max_completion_tokens")  # as OpenAI's newer models call it
    if body.get(dialect.limit_name, 0) > settings.limit.plain:
        return replace(dialect, refuses_room=True)
    return None


def _blamed_fields(complaint: Complaint, body: JsonObject) -> list[str]:
    """Return the fields that a complaint names as `param` or, as Gemini and Mistral do, only in its text."""
    if (param := complaint.param.partition(".")[0]) in body:
        return [param]
    if not _NOT_TAKEN.search(complaint.message):
        return []
    return [name for name in body if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", complaint.message)]
