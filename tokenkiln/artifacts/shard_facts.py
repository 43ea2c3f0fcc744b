"""A teacher shard's header. It stands apart from the reader, since the GPU check writes shards without msgspec."""

import json
from dataclasses import asdict, dataclass

from tokenkiln.artifacts.probe import Probe


@dataclass(frozen=True, kw_only=True)
class ShardFacts:
    dtype: str  # that the teacher computed in
    route: str | None = None  # the first release did not record it
    targets: int
    loss: float  # the sum over its examples' targets
    mass: dict[str, float]  # k → the probability in the first k entries, summed over its targets
    probe: Probe | None = None

    def to_json(self) -> str:
        values = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps(values, separators=(",", ":"))
