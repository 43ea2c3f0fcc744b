"""Read again samples that have no `fault`, since the reader that stored them could take markup for text."""

from msgspec.structs import replace

from tokenkiln.chat.masking import encode_all
from tokenkiln.chat.reading import Reply
from tokenkiln.core.errors import DroppedRow
from tokenkiln.models.generation import share_of_reasoning
from tokenkiln.preparation.sample_prompts import PromptRecord, SourcePrompts
from tokenkiln.preparation.samples import Answer


def read_again(answer: Answer, record: PromptRecord, prompts: SourcePrompts) -> Answer | None:
    """Return an older sample as it is read today, or None if what was stored of it is not enough for that."""
    text, reasoning = answer.message.get("content", ""), answer.message.get("reasoning_content", "")
    calls = [call["function"] for call in answer.message.get("tool_calls", ())]
    if reasoning and text.startswith((" ", "`", '"', "'", ".", ",")) and not text.startswith("```"):
        return None  # it was cut in a sentence that names </think>
    if calls and not _is_all_stored(answer, record, prompts):
        return None  # nothing after the first call was kept, but for other calls
    opened = None
    if prompts.endings and record.ids is not None and not (reasoning or calls):
        opened = prompts.endings.opened_by(record.ids)
    read = prompts.reader.read(text, record.chat.tools, opened)
    if answer.ended == "stop" and read.fault == "unfinished_thought":
        return None  # the stop string ended its thought
    reply = Reply(read.text, reasoning or read.reasoning, calls or read.calls, read.fault)
    return replace(
        answer,
        message=reply.message(),
        fault=reply.fault,
        ended="end_token" if answer.ended == "malformed" and prompts.tokenizer else answer.ended,
        reasoning_tokens=share_of_reasoning(reply, answer.tokens),
    )


def _is_all_stored(answer: Answer, record: PromptRecord, prompts: SourcePrompts) -> bool:
    """Say whether the stored message, as the writer's template writes it, is as long as the output was."""
    if not prompts.tokenizer:
        return True  # the server took the calls out of the text
    if not prompts.codec:
        return False
    chat = record.chat
    try:
        turn = prompts.codec.conversation(
            [*chat.messages, answer.message], chat.tools, [len(chat.messages)], chat.variables
        )
    except DroppedRow:
        return False
    (encoded,) = encode_all(prompts.tokenizer, [turn])
    return not isinstance(encoded, DroppedRow) and answer.tokens <= encoded[1].sum() + 1
