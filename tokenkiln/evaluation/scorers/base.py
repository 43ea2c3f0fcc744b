"""What a scorer is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenkiln.config.plans import RequestKind
from tokenkiln.config.schema import Scoring

Record = dict[str, Any]


@dataclass(frozen=True)
class Scorer:
    request: RequestKind  # what it needs from the model
    score: Callable[[Record, Record, Scoring], Record]  # an item and its prediction → `prediction`, `correct` and more
    summarize: Callable[[list[Record]], Record] = lambda records: {}  # metrics beyond accuracy
