"""How fast each teacher has been on this machine, for `tokenkiln status`."""

import platform
from pathlib import Path

from tokenkiln.config.plans import ModelPlan
from tokenkiln.config.schema import Runtime
from tokenkiln.util.files import digest, read_remembered, to_json, user_cache, write_atomic

_ENOUGH_S = 60  # a shorter pass says less than a longer one before it


def _file(model: ModelPlan, runtime: Runtime) -> Path:
    where = [platform.node(), runtime.device, runtime.device_map, runtime.threads, runtime.engine, runtime.ray_address]
    return user_cache("rates") / digest([model.deciding().key_parts, runtime.servers if model.serving else where])


def note_pass(model: ModelPlan, runtime: Runtime, tokens: int, seconds: float) -> None:
    earlier = read_remembered(_file(model, runtime), tuple[int, float])
    if not earlier or seconds >= min(earlier[1], _ENOUGH_S):
        write_atomic(_file(model, runtime), to_json([tokens, seconds]))


def tokens_a_second(model: ModelPlan, runtime: Runtime) -> float | None:
    earlier = read_remembered(_file(model, runtime), tuple[int, float])
    return earlier[0] / earlier[1] if earlier and earlier[1] > 0 else None
