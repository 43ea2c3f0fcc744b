"""Read a chat completion of an OpenAI-compatible server into what the model said."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenkiln.chat.known_notations import THINK
from tokenkiln.chat.messages import read_parts
from tokenkiln.chat.reading import ANY_MODEL, BROKEN_CHARACTER, Reply
from tokenkiln.chat.tools import Tools, read_call
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import JsonObject, objects
from tokenkiln.models.completions import Completion, Ended, WrittenToken
from tokenkiln.models.generation import share_of_reasoning
from tokenkiln.models.http_errors import TransientError, as_word

_FINISHED = ("stop", "eos", "end_turn", "stop_sequence", "tool_calls", "function_call")
_CUT_OFF: dict[str, Ended] = {
    "length": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "model_length": "context",
    "model_context_window_exceeded": "context",
}
_BROKEN_OFF = ("abort", "error", "cancelled", "insufficient_system_resource")  # by the server, so it is asked again


@dataclass(frozen=True)
class Usage:
    """A server's count of one request's tokens. Each is 0 if the server does not give it."""

    prompt: int = 0
    written: int = 0
    reasoning: int = 0  # a part of `written`
    cached: int = 0  # of the prompt. Most servers count them in `prompt` too, but not all


def read_usage(answer: object) -> Usage:
    """Read the `usage` of any answer."""

    def count(*path: str) -> int:
        value = answer
        for name in ("usage", *path):
            value = value.get(name) if isinstance(value, dict) else None
        return int(value) if isinstance(value, int | float) and 0 < value < 2**63 else 0

    prompt, shown = count("prompt_tokens"), count("completion_tokens")
    hidden = max(0, count("total_tokens") - prompt - shown) if prompt else 0  # Gemini counts reasoning only there
    cached = count("cache_read_input_tokens") + count("cache_creation_input_tokens")
    return Usage(
        prompt,
        shown + hidden,
        count("completion_tokens_details", "reasoning_tokens") or hidden,
        cached or count("prompt_tokens_details", "cached_tokens"),
    )


def estimate_tokens(text: str) -> int:
    """Estimate a text's tokens, rather too high than too low, where no server has counted them."""
    return len(text.encode(errors="replace")) // 3


def read_completion(completion: JsonObject, tools: Tools, stops: Sequence[str], limit: int) -> Completion:
    """Read the reply to a request for at most `limit` tokens, and cut its answer at the first stop string."""
    choice, usage = completion["choices"][0], read_usage(completion)
    ended, cause = _ending(choice | {"error": choice.get("error") or completion.get("error")}, usage, limit)
    tokens = limit if ended == "max_new_tokens" else min(usage.written, limit)
    # Gemini sends no message where a filter or the limit has left no text.
    message = choice["message"] if ended == "end_token" else choice.get("message") or {}
    reply, is_stopped = _read_message(message, tools, stops, is_cut_off=ended != "end_token")
    has_answer = reply.text.strip() or reply.calls or reply.fault or is_stopped
    if (reply.reasoning or usage.reasoning) and not (has_answer or cause):
        reply = replace(reply, fault="unfinished_thought")
    in_thought = usage.reasoning or share_of_reasoning(reply, tokens)
    ended = "stop" if is_stopped and not cause else ended
    return Completion(reply, ended, tokens, in_thought, cause=cause, written=_written_tokens(choice))


def _written_tokens(choice: JsonObject) -> tuple[WrittenToken, ...]:
    entries = (choice.get("logprobs") or {}).get("content") or ()
    return tuple(
        WrittenToken(entry["token"], [(each["token"], float(each["logprob"])) for each in entry["top_logprobs"]])
        for entry in entries
        if entry.get("top_logprobs")
    )


def _ending(choice: JsonObject, usage: Usage, limit: int) -> tuple[Ended, str]:
    """Return how an answer ended and, if the server stopped it or the model refused, the server's word for that."""
    given, message = choice.get("finish_reason"), choice.get("message") or {}
    reason, parts = str(given or "").lower(), message.get("content")
    if (
        native := str(choice.get("native_finish_reason")).lower()
    ) in _CUT_OFF:  # a gateway may have translated it badly
        reason = native
    if reason in _BROKEN_OFF or choice.get("error"):
        raise TransientError(f"the finish_reason {reason if reason in _BROKEN_OFF else 'error'}", 500)
    if message.get("refusal") or (isinstance(parts, list) and any(map(_is_refusal, parts))):
        return "unfinished", "refusal"
    if not reason:
        written = usage.written or estimate_tokens(f"{message.get('reasoning_content') or ''}{parts or ''}")
        return "end_token" if written < limit else "max_new_tokens", ""
    if reason in _CUT_OFF:
        return "context" if 0 < usage.written < limit else _CUT_OFF[reason], ""
    if reason in _FINISHED:
        return "end_token", ""
    word = as_word(str(given).replace(": ", "-").replace(" ", "_")) or "an unknown finish_reason"
    return "filtered" if reason.startswith("content_filter") else "unfinished", word


def _is_refusal(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "refusal"


def _read_message(given: JsonObject, tools: Tools, stops: Sequence[str], is_cut_off: bool) -> tuple[Reply, bool]:
    """Return the reply, and whether it held a stop string. A server may leave reasoning and calls in the text."""
    text, calls = given.get("content") or "", objects(given.get("tool_calls"), "tool_calls")
    if not calls and given.get("function_call"):  # the API's older form
        calls = [{"function": given["function_call"]}]
    reasoning = str(given.get("reasoning_content") or given.get("reasoning") or given.get("thinking") or "")
    if isinstance(text, list):
        parts = read_parts([part for part in text if not _is_refusal(part)], set())
        text, reasoning, calls = parts.text, reasoning or parts.reasoning, calls or parts.calls
    if reasoning.strip():  # the thought is over, so a </think> in the text is only text
        text = THINK.opening + THINK.closing + text
    cut = ANY_MODEL.stop_at(text, stops)
    reply = ANY_MODEL.read(text[:cut].rstrip(BROKEN_CHARACTER) if is_cut_off else text[:cut], tools)
    reply = replace(reply, reasoning=reasoning.strip() or reply.reasoning)
    try:
        return replace(
            reply, calls=[read_call(call, set())["function"] for call in calls] or reply.calls
        ), cut is not None
    except DroppedRow:
        return replace(reply, fault="broken_call"), cut is not None
