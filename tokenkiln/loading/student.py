"""Runs a model on a batch with the chunked loss in the place of its head.

That happens inside the model's own forward pass, so that DDP, FSDP, peft and autocast all see an ordinary step.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tokenkiln.inference.devices import is_out_of_memory
from tokenkiln.loading.chunks import ChunkedHead, Finish
from tokenkiln.loading.loss import Objective, row_losses, targets_of

Batch = Mapping[str, Tensor]
_SMALL, _HUGE = 2.0**-12, 2.0**40


def student_logits(model: Any, batch: Batch) -> Tensor:
    inputs = {name: batch[name] for name in ("input_ids", "position_ids", "attention_mask") if name in batch}
    return model(**inputs, use_cache=False).logits


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def isolates_packed_examples(model: Any) -> bool:
    """Whether restarting position_ids hides earlier tokens. It does not for recurrent models, and some older ones."""
    if getattr(model, "_is_stateful", False):
        return False
    positions = torch.tensor([[0, 1, 2, 0, 1, 2]], device=model.device)
    pair = torch.tensor([[1, 2, 3, 1, 2, 3], [3, 0, 2, 1, 2, 3]], device=model.device)
    try:
        with _evaluating(model):
            first, second = (
                student_logits(model, {"input_ids": ids[None], "position_ids": positions})[0, 3:] for ids in pair
            )
    except (TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return torch.allclose(first, second, rtol=0, atol=1e-6)


@contextmanager
def _replaced(module: Any, forward: Callable[..., Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yields the usual one. With a device_map, accelerate's `forward` moves the inputs and calls `_old_forward`."""
    slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    usual, own = getattr(module, slot), vars(module).get(slot)
    setattr(module, slot, forward)
    try:
        yield usual
    finally:
        if own:
            setattr(module, slot, own)
        else:
            delattr(module, slot)


def _learn_finish(model: Any) -> tuple[Finish, int] | None:
    """Has the head give known values, and sees what the model makes of them. None if that is no scale or soft cap."""
    given: list[Tensor] = []

    def known(hidden: Tensor) -> Tensor:
        output = usual(hidden)
        values = torch.linspace(-60, 60, output.shape[-1], device=output.device)
        values[0], values[1] = _SMALL, _HUGE
        given.append(values)
        return values.clone().expand_as(output)

    if (head := model.get_output_embeddings()) is None:
        return None
    with _replaced(head, known) as usual, _evaluating(model):
        logits = student_logits(model, {"input_ids": torch.ones(1, 1, dtype=torch.long, device=model.device)})[0, 0]
    if len(given) != 1 or logits.shape != given[0].shape:
        return None
    scale, largest = float(logits[0]) / _SMALL, float(logits[1])
    finish = Finish(1.0 if abs(scale - 1) < 1e-6 else scale, largest if largest < _HUGE * scale / 2 else None)
    agrees = torch.allclose(finish.apply_(given[0]).to(logits.device), logits.float(), rtol=1e-5, atol=1e-5)
    return (finish, len(logits)) if agrees else None


class StudentPass:
    def __init__(self, model: Any) -> None:
        self._model, self._learnt = model, _learn_finish(model)
        self.chunked = self._learnt is not None

    def __call__(
        self, wrapped: Any, batch: Batch, objective: Objective, divisor: float | None
    ) -> tuple[Tensor, Tensor]:
        """The loss, and five sums: the objective, the cross-entropy, the KL, the targets, and those with a teacher row.

        `wrapped` is the model as Trainer calls it. Without a `divisor`, the loss is the mean over this batch's targets.
        """
        predicting, targets = targets_of(batch, with_teacher=objective.alpha > 0)
        over = max(len(targets), 1) if divisor is None else divisor
        counts = torch.stack([predicting.sum(), targets.covered.sum()])
        if not self._learnt:
            logits = student_logits(wrapped, batch)[predicting].float()
            cross_entropy, kl = row_losses(logits, logits / targets.temperature, targets, objective.reverse)
            total = objective.total(cross_entropy, kl, targets)
            return total / over, torch.cat([torch.stack([total, cross_entropy.sum(), kl.sum()]).detach(), counts])

        head, (finish, vocab_size), kept = self._model.get_output_embeddings(), self._learnt, {}

        def loss_of(hidden: Tensor) -> Tensor:
            chosen, own = hidden[predicting.to(hidden.device)], targets.to(hidden.device)
            loss, kept["sums"] = ChunkedHead(head, usual, finish, vocab_size).sums(chosen, own, objective, over)
            return loss.view(1, 1, 1).clone()  # FSDP warns of a view

        # The loss leaves the head as its output, and the model as its logits. It must not be scaled or capped between.
        def set_aside(module: Any, inputs: object, loss: Tensor) -> Tensor:
            kept["loss"] = loss
            return loss.detach().clone()

        def put_back(module: Any, inputs: object, output: Any) -> None:
            output["logits"] = kept["loss"]

        with (
            _replaced(head, loss_of) as usual,
            head.register_forward_hook(set_aside),
            self._model.register_forward_hook(put_back, prepend=True),
        ):
            loss = student_logits(wrapped, batch).float().sum()
        sums = kept["sums"].to(loss.device)
        # FSDP rounds a layer's output to half precision, so the value comes from the sums.
        return loss - loss.detach() + sums[0] / over, torch.cat([sums, counts.to(loss.device)])
