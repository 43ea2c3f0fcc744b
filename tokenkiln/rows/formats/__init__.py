"""Row formats. Each turns one row into samples; to add one, write its module and list it here."""

from tokenkiln.rows.formats import context_qa, documents, messages, pairs, sharegpt
from tokenkiln.rows.formats.samples import RowFormat

FORMATS: dict[str, RowFormat] = {
    "alpaca": pairs.ALPACA,
    "messages": messages.FORMAT,
    "sharegpt": sharegpt.FORMAT,
    "context_qa": context_qa.FORMAT,
    "prompt_answer": pairs.PROMPT_ANSWER,
    "continuation": documents.CONTINUATION,
    "text": documents.TEXT,
}
