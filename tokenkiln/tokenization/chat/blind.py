"""Proves that a template only copies the texts of a conversation of some shape, and never looks at them.

The conversation is rendered with an object in the place of each text. That object can be joined to strings, trimmed and
written out, and anything else that is done to it ends the proof. If the render gets through, no branch depended on a
text, so filling in the skeleton gives the real render of every conversation of that shape, and Jinja need not run.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes

from tokenkiln.rows.formats.samples import Message
from tokenkiln.tokenization.chat.template import ChatTemplate, Context, new_environment
from tokenkiln.util.errors import DroppedRow

# Other statements, such as macros, can catch what was written out and look at it as an ordinary string.
_HARMLESS = (nodes.Output, nodes.If, nodes.For, nodes.Assign, nodes.Scope, nodes.Break, nodes.Continue)


@dataclass
class Proof:
    trims: bool = False  # then it holds only for texts with no whitespace at either end


class _Looked(BaseException):
    """Not an Exception, since Jinja swallows those in places."""


class _Sealed:
    """Stands for a text that is not empty."""

    def __init__(self, text: str, proof: Proof) -> None:
        self._text, self._proof = text, proof

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: object) -> "_Sealed":
        return _Sealed(self._text + _as_string(other), self._proof)

    def __radd__(self, other: object) -> "_Sealed":
        return _Sealed(_as_string(other) + self._text, self._proof)

    def _look(self, *_: object) -> NoReturn:
        raise _Looked

    __str__ = __repr__ = __format__ = __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = _look
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __int__ = __float__ = __index__ = _look


def _as_string(value: object) -> str:
    if isinstance(value, _Sealed):
        return value._text
    if type(value) is not str:  # such as markup, which would escape what it is joined to
        raise _Looked
    return value


def _trim(value: Any, chars: str | None = None) -> object:
    if not isinstance(value, _Sealed) or chars is not None:
        return jinja2.filters.do_trim(value, chars)
    value._proof.trims = True
    return _Sealed(value._text.strip(), value._proof)


@lru_cache(maxsize=32)
def _for_sealed_texts(source: str) -> jinja2.Template | None:
    environment = new_environment()
    for statement in environment.parse(source).find_all(nodes.Stmt):
        if not isinstance(statement, _HARMLESS) or getattr(statement, "recursive", False):
            return None
    environment.finalize = lambda value: value._text if isinstance(value, _Sealed) else value
    environment.filters["trim"] = _trim
    environment.tests["string"] = lambda value: isinstance(value, str | _Sealed)
    return environment.from_string(source)


def prove_blind(template: ChatTemplate, messages: list[Message], text: str) -> Proof | None:
    """`messages` have made-up texts, and `text` is their render."""
    if not (compiled := _for_sealed_texts(template.source(with_tools=False))):
        return None
    proof = Proof()
    sealed = [
        {key: value if key == "role" else _Sealed(value, proof) for key, value in message.items()}
        for message in messages
    ]
    try:
        return proof if template.render_with(compiled, sealed, Context()) == text else None
    except (_Looked, DroppedRow):
        return None
