"""Row formats. Each turns one row into samples; to add one, write its module and list it here."""

from tokenkiln.rows.formats import chats, context_qa, documents, pairs
from tokenkiln.rows.formats.samples import RowFormat

FORMATS: dict[str, RowFormat] = {
    "alpaca": pairs.ALPACA,
    "prompt_answer": pairs.PROMPT_ANSWER,
    "messages": chats.MESSAGES,
    "sharegpt": chats.SHAREGPT,
    "context_qa": context_qa.FORMAT,
    "continuation": documents.CONTINUATION,
    "text": documents.TEXT,
}
