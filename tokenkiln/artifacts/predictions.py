"""predictions/M/K: what one model made of each item of a task."""

from typing import Literal

import msgspec

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.artifacts.probe import Probe
from tokenkiln.config.plans import RequestKind

Ended = Literal["end_token", "stop", "max_new_tokens", "context", "too_long", "generator", "filtered", "malformed"]


class PredictionsManifest(Manifest, kw_only=True, omit_defaults=True):
    count: int
    request: RequestKind
    ended: dict[str, int]
    engine: str | None = None  # None for a user's own generator
    route: str | None = None
    probe: Probe | None = None


class Prediction(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A generated text, or the likelihood of each of an item's answers or choices."""

    text: str | None = None
    ended: Ended | None = None
    numbers: dict[str, float] | None = None  # from a user's own generator

    logprobs: list[float] = []
    greedy: list[bool] = []  # whether greedy decoding would have given this answer
    texts: list[str] = []  # the most likely token in the place of each of the answer's


class Predictions(Artifact[PredictionsManifest]):
    manifest_type = PredictionsManifest

    def read(self) -> list[Prediction]:
        return list(self.lines("predictions.jsonl", Prediction))
