"""Keep one loaded model between uses, so that a teacher is loaded once for all sources, and a model for all tasks.

The model may be weights in this process, a vLLM server, Ray workers or a user's generator. There is room for only one,
because two may not fit the GPU: loading a model first unloads the one before it.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

Model = TypeVar("Model")


@dataclass
class _Slot:
    is_open: bool = False  # whether models are being kept
    identity: object = None
    model: Any = None
    unloading: ExitStack = field(default_factory=ExitStack)


_slot = _Slot()


@contextmanager
def keeping_models() -> Iterator[None]:
    """Inside this block, a model stays loaded until another one is needed. Blocks may be nested."""
    was_open, _slot.is_open = _slot.is_open, True
    try:
        yield
    finally:
        _slot.is_open = was_open
        if not was_open:
            unload()


@contextmanager
def loaded(identity: object, load: Callable[[], AbstractContextManager[Model]]) -> Iterator[Model]:
    """Give the model that `load` makes, or the kept one if it has an equal identity.

    Outside `keeping_models`, the model is unloaded at the end of this block.
    """
    if not _slot.is_open:
        with load() as model:
            yield model
        return
    if not is_loaded(identity):
        unload()
        _slot.model = _slot.unloading.enter_context(load())
        _slot.identity = identity
    yield _slot.model


def is_loaded(identity: object) -> bool:
    """Say whether the kept model has this identity."""
    return holds_model() and _slot.identity == identity


def holds_model() -> bool:
    """Say whether any model is being kept."""
    return _slot.model is not None


def unload() -> None:
    """Unload the kept model, if there is one, and give its GPU memory back to the driver."""
    if not holds_model():
        return
    _slot.identity = _slot.model = None
    _slot.unloading.close()
    gc.collect()  # a tuned model's layers refer to each other
    if "torch" in sys.modules:
        from tokenkiln.models.inference.devices import release_all_memory

        release_all_memory()
