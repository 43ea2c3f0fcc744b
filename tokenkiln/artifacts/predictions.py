"""predictions/M/K: what one model made of each item of a task."""

import msgspec

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.artifacts.probe import Probe
from tokenkiln.artifacts.tasks import Objects
from tokenkiln.config.plans import RequestKind
from tokenkiln.engines.base import Ended


class PredictionsManifest(Manifest, kw_only=True, omit_defaults=True):
    count: int  # of predictions. The samples of one prompt follow each other
    request: RequestKind
    ended: dict[str, int]
    engine: str | None = None  # None for a user's own generator
    route: str | None = None
    probe: Probe | None = None
    samples: int = 1
    mode: str | None = None
    warnings: list[str] = []  # of what the model was not given


class Prediction(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A generated text, or the likelihood of each of an item's answers or choices."""

    text: str | None = None
    ended: Ended | None = None
    numbers: dict[str, float] | None = None  # from a user's own generator
    calls: Objects | None = None  # that a server has taken out of the text

    logprobs: list[float] = []
    greedy: list[bool] = []  # whether greedy decoding would have given this answer
    texts: list[str] = []  # the most likely token in the place of each of the answer's
    tokens: int | None = None  # in a document
    truncated: bool = False  # the prompt lost its start, as `too_long: truncate` allows


class Predictions(Artifact[PredictionsManifest]):
    manifest_type = PredictionsManifest

    def read(self) -> list[Prediction]:
        return list(self.lines("predictions.jsonl", Prediction))
