"""Train a batch as a prefix forest, so that a prefix which several of its examples share is computed once.

The model runs on the forest's nodes as one line (`models/inference/forest.py`), with the attention that scoring uses:
in blocks on any device, or one variable-length FlashAttention call a layer. Each token of the batch is then read from
its node, so a target that several examples have counts for each of them:

    examples        1 2 3 | 1 2 4 5         nodes       1 2 3 4 5
    node_of_token   0 1 2   0 1 3 4         positions   0 1 2 2 3

The forest reaches each layer in the place of its mask. So a layer that is computed again in the backward pass, as with
gradient checkpointing, gets the same one.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from tokenkiln.models.inference import flash
from tokenkiln.models.inference.attention import BlockAttention, Call, query_scaling_modules
from tokenkiln.models.inference.forest import Forest, lexical_order
from tokenkiln.models.inference.layers import Layer, Reach, Unsupported, attention_named, survey
from tokenkiln.models.inference.model import find_body
from tokenkiln.training.probes import evaluating

_NAME = "tokenkiln_tree"
_MOST_ERROR = 0.05  # as a share of the expected values' size, which allows for half precision
_PROBE = ([2, 3, 4, 5], [2, 3, 6, 7, 8], [9, 10, 11, 12])


class _Blocks(BlockAttention):
    block_tokens = {"cuda": 1024, "cpu": 256}  # more than in scoring, since each block keeps its keys for the gradient


class _Line:
    """What a layer gets in the place of its mask. It is no dataclass, which FSDP would take apart and copy."""

    def __init__(self, attention: BlockAttention, reach: Reach, dtype: torch.dtype | None) -> None:
        self.attention, self.reach, self.dtype = attention, reach, dtype

    def __getitem__(self, rows: object) -> "_Line":
        """Return the line unchanged. Gemma 4 slices its masks."""
        return self


_lines: ContextVar[dict[int | None, _Line]] = ContextVar(_NAME)  # by the size of a layer's window or chunk


def _mask(local_size: int | None = None, **_: Any) -> _Line:
    return _lines.get()[local_size]


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Line, **options: Any) -> Any:
    line, sinks, size = attention_mask, options.get("s_aux"), query.shape[3]
    layer = Layer(
        line.reach, options.get("softcap"), sinks is not None, query.shape[1], key.shape[1], size, value.shape[3]
    )
    call = Call(0, layer, options.get("scaling") or size**-0.5, sinks, options.get("dropout") or 0.0)
    inputs = [tensor[0] for tensor in (query, key, value)]
    if line.dtype:  # autocast does not know the kernel, and rotary embeddings leave queries and keys in float32
        inputs = [tensor.transpose(0, 1).to(line.dtype).contiguous().transpose(0, 1) for tensor in inputs]
    return line.attention(inputs[0], inputs[1], inputs[2], call).to(value.dtype)[None].contiguous(), None


AttentionMaskInterface.register(_NAME, _mask)
AttentionInterface.register(_NAME, _attend)


def examples_in(batch: Mapping[str, Tensor]) -> list[np.ndarray] | None:
    """Return the places of each example's tokens in a flattened batch, or None if its masks say more than that."""
    rows, length = batch["input_ids"].shape
    positions = np.tile(np.arange(length), (rows, 1))
    is_present = np.ones(positions.shape, bool)
    if "attention_mask" in batch:
        if "position_ids" in batch or batch["attention_mask"].shape != (rows, length):
            return None
        is_present = batch["attention_mask"].cpu().numpy() != 0
    elif "position_ids" in batch:
        positions = batch["position_ids"].cpu().expand(rows, length).numpy()
    if "source_of_token" in batch:
        is_present = batch["source_of_token"].cpu().numpy() >= 0
    places = np.flatnonzero(is_present)
    examples = np.split(places, np.flatnonzero(positions.ravel()[places] == 0)[1:])
    counts_up = all(np.array_equal(positions.ravel()[own], np.arange(len(own))) for own in examples)
    return examples if len(places) and counts_up else None


class TreeAttention:
    """A model's attention over the forest of a batch."""

    def __init__(self, model: Any) -> None:
        """Raise Unsupported unless the model gives the logits of separate examples on their forest."""
        body = find_body(model)
        if query_scaling_modules(body):
            raise Unsupported("it scales each query by its place in the whole sequence")
        self._config = body.config
        self.kernel_dtype: torch.dtype | None = None  # None while attention is computed in blocks
        with evaluating(model):
            self._layers = survey(model, body, torch.ones(1, 4, dtype=torch.long, device=model.device))
        self._dropout = self._require_model_agrees(model)

    def use_kernel(self, device: torch.device, dtype: torch.dtype) -> None:
        """Use FlashAttention from now on, in the half precision `dtype`. Raise Unsupported if it does not fit."""
        if dtype == torch.float32:
            raise Unsupported("it has no float32 form")
        if self._dropout:
            raise Unsupported("it has no dropout")
        for layer in dict.fromkeys(self._layers):
            if layer.has_sinks:  # they need the scores' log-sum-exp, for which the kernel has no gradient
                raise Unsupported("it has no gradient for attention sinks")
            if need := flash.lacks(layer):
                raise Unsupported(f"it has no {need}")
            _require_kernel_agrees(layer, device, dtype)
        self.kernel_dtype = dtype

    @contextmanager
    def over(self, batch: Mapping[str, Tensor]) -> Iterator[Mapping[str, Tensor]]:
        """Yield the batch with its forest, for a block that holds both its forward and its backward pass.

        The forest is `node_ids` and `node_positions`, and `node_of_token` in the shape of `input_ids`.
        """
        if not (examples := examples_in(batch)):
            yield batch
            return
        ids = batch["input_ids"].cpu().numpy()
        sequences = [ids.ravel()[places] for places in examples]
        order, nodes = lexical_order(sequences), np.zeros(ids.size, np.int64)
        forest = Forest.grow([sequences[i] for i in order])
        for i, path in zip(order, forest.paths, strict=True):
            nodes[examples[i]] = path
        arrays = {
            "node_ids": forest.tokens[None],
            "node_positions": forest.positions[None],
            "node_of_token": nodes.reshape(ids.shape),
        }
        device = batch["input_ids"].device
        with self._attending(flash.FlashAttention(forest) if self.kernel_dtype else _Blocks(forest)):
            yield {**batch, **{name: torch.from_numpy(array).to(device) for name, array in arrays.items()}}

    @contextmanager
    def _attending(self, attention: BlockAttention) -> Iterator[None]:
        reaches = {layer.reach.window or layer.reach.chunk: layer.reach for layer in self._layers}
        lines = {size: _Line(attention, reach, self.kernel_dtype) for size, reach in reaches.items()}
        # A model may ask for a kind of mask that none of its layers uses.
        token = _lines.set(defaultdict(lambda: next(iter(lines.values())), lines))
        try:
            with attention_named(self._config, _NAME):
                yield
        finally:
            _lines.reset(token)

    def _require_model_agrees(self, model: Any) -> bool:
        """Compare the logits on a small forest with the model's own. Return whether training drops attention out."""
        forest, dropouts = Forest.grow([np.array(tokens) for tokens in _PROBE]), list[float]()

        class Watched(_Blocks):
            def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
                dropouts.append(call.dropout)
                return super().attend(query, key, value, call)

        def logits(ids: Any, **options: Tensor) -> Tensor:
            return model(input_ids=torch.tensor(ids, device=model.device)[None], use_cache=False, **options).logits[0]

        with evaluating(model), torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            expected = torch.cat([logits(tokens) for tokens in _PROBE]).float()
            positions = torch.tensor(forest.positions, device=model.device)[None]
            with self._attending(Watched(forest)):
                found = logits(forest.tokens, position_ids=positions)[np.concatenate(forest.paths)].float()
                model.train()
                logits(forest.tokens, position_ids=positions)
        # Rounding can send a token to another expert, so it is the typical position that counts.
        if not (error := float((found - expected).abs().mean(1).median() / expected.std())) < _MOST_ERROR:
            raise Unsupported(f"logits differ from those of its own attention by {error:.0%}")
        return any(dropouts)


def _require_kernel_agrees(layer: Layer, device: torch.device, dtype: torch.dtype) -> None:
    """Compare the kernel's output and gradients with those in blocks, with a window short enough to matter."""
    forest = Forest.grow([np.arange(40), np.append(np.arange(17), np.arange(50, 70)), np.arange(70, 74)])
    short = Reach(window=layer.reach.window and 5, chunk=layer.reach.chunk and 7)
    call, random = Call(0, dataclasses.replace(layer, reach=short), 0.7 * layer.key_size**-0.5), torch.Generator()
    inputs = flash.random_inputs(layer, len(forest.tokens), random.manual_seed(0), device, dtype)
    direction = torch.randn(len(forest.tokens), layer.heads, layer.value_size, generator=random).to(device)

    def results(attention: BlockAttention, kind: torch.dtype) -> list[Tensor]:
        query, key, value = (part.float().requires_grad_() for part in inputs)
        with torch.enable_grad():
            output = attention(query.to(kind), key.to(kind), value.to(kind), call).float()
            return [output.detach(), *torch.autograd.grad(output, (query, key, value), direction)]

    kernels, blocks = results(flash.FlashAttention(forest), dtype), results(_Blocks(forest), torch.float32)
    for found, expected in zip(kernels, blocks, strict=True):
        if not (error := float((found - expected).norm() / expected.norm())) < _MOST_ERROR:
            raise Unsupported(f"its output or gradient is off by {error:.0%}")
