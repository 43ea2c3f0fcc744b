"""Show an example with its targets marked: in a terminal, as plain text, or in a notebook."""

import html
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from tokenkiln.core.terminal import printable

_TARGET_STYLE = "background:#b7f0c2;color:#000"


def _runs(texts: Sequence[str], mask: np.ndarray, separator: str = "") -> Iterator[tuple[str, bool]]:
    """Yield the text of each run of targets or of other tokens, and which of the two it is."""
    for is_target, run in groupby(zip(texts, mask, strict=True), key=lambda pair: bool(pair[1])):
        yield printable(separator.join(text for text, _ in run)), is_target


def as_plain(texts: Sequence[str], mask: np.ndarray, separator: str = "") -> str:
    """Write tokens' texts with the targets between ⟦ and ⟧."""
    return "".join(f"⟦{text}⟧" if is_target else text for text, is_target in _runs(texts, mask, separator))


def as_html(texts: Sequence[str], mask: np.ndarray) -> str:
    """Write tokens' texts with the targets in green."""
    spans = (
        f'<span style="{_TARGET_STYLE}">{html.escape(text)}</span>' if is_target else html.escape(text)
        for text, is_target in _runs(texts, mask)
    )
    return f'<pre class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">{"".join(spans)}</pre>'


class ExamplePrinter:
    """A function that prints tokens' texts, in colour on a terminal. With `boundaries`, it shows where tokens end."""

    def __init__(self, boundaries: bool = False) -> None:
        from rich.console import Console

        self._console, self._separator = Console(soft_wrap=True, highlight=False), "│" if boundaries else ""
        self.is_coloured = sys.stdout.isatty() and not self._console.no_color

    def __call__(self, texts: Sequence[str], mask: np.ndarray) -> None:
        """Print one example, and a blank line."""
        from rich.text import Text

        if not self.is_coloured:
            print(as_plain(texts, mask, self._separator), end="\n\n")
            return
        runs = _runs(texts, mask, self._separator)
        styled = (Text(text, "black on green" if is_target else "dim") for text, is_target in runs)
        self._console.print(Text.assemble((self._separator, "dim")).join(styled), end="\n\n")
