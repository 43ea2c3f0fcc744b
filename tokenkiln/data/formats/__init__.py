"""Row formats. Each turns one row into samples; to add one, write its module and list it here."""

from tokenkiln.data.formats import context_qa, conversations, documents, preference
from tokenkiln.data.formats.base import RowFormat

FORMATS: dict[str, RowFormat] = {
    "alpaca": conversations.ALPACA,
    "prompt_answer": conversations.PROMPT_ANSWER,
    "messages": conversations.MESSAGES,
    "sharegpt": conversations.SHAREGPT,
    "preference": preference.FORMAT,
    "context_qa": context_qa.FORMAT,
    "continuation": documents.CONTINUATION,
    "text": documents.TEXT,
}
