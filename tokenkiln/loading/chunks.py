"""The head and the loss, a few hundred targets at a time, so that no tensor holds every target's logits.

The loss cannot tell apart the tokens that are neither in the teacher's row nor the label. So a target's logits are
summed up as a tiny vocabulary, on which the ordinary loss runs:

    logits     the  a   cat  dog  ...  zoo        the teacher stored `cat` and `the`, and the label is `dog`
    summary    cat  the  dog  (the log-sum-exp of all others)

Gradients are computed along with each chunk's loss, so no chunk is kept or computed again for the backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tokenkiln.loading.loss import NEVER, Objective, Targets, row_losses

CELLS = {"cpu": 2**25, "cuda": 2**26}  # logits in a chunk


@dataclass(frozen=True)
class Finish:
    """What a model does to its head's output. Granite scales it, and Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, finished: Tensor) -> Tensor | float:
        return (finished / self.cap).square_().neg_().add_(1).mul_(self.scale) if self.cap else self.scale


def _exponentials_(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Turns each row into a multiple of its softmax. Returns the rows' sums, and their log-sum-exp."""
    largest = logits.amax(1, keepdim=True)
    sums = logits.sub_(largest).exp_().sum(1, keepdim=True)
    return sums, largest + sums.log()


def _chunk(logits: Tensor, targets: Targets, objective: Objective, with_gradient: bool) -> Tensor:
    """The sums of the objective, the cross-entropy and the KL. Leaves the first one's gradient in `logits`."""
    temperature, width = targets.temperature, targets.ids.shape[1]
    is_label = (targets.ids == targets.labels[:, None]) & (targets.logprobs > -torch.inf)
    present = torch.cat([targets.logprobs > -torch.inf, ~is_label.any(1, keepdim=True)], 1)
    columns = torch.cat([targets.ids, targets.labels[:, None]], 1).where(present, targets.labels[:, None])
    picked = logits.gather(1, columns)
    logits.scatter_(1, columns, NEVER)
    copies = [logits] if temperature == 1 else [logits, (logits / temperature).clamp_(min=NEVER)]
    sums, others = zip(*map(_exponentials_, copies), strict=True)

    own_columns = torch.arange(width, device=logits.device).expand(len(targets), -1)
    summed_up = replace(targets, ids=own_columns, labels=is_label.int().argmax(1).where(is_label.any(1), width))
    with torch.set_grad_enabled(with_gradient):
        inputs = [part.requires_grad_(with_gradient) for part in (picked, *others)]
        plain = torch.cat([picked.where(present, NEVER), others[0]], 1)
        tempered = torch.cat([(picked / temperature).where(present, NEVER), others[-1]], 1)
        cross_entropy, kl = row_losses(plain, tempered, summed_up, objective.reverse)
        total = objective.total(cross_entropy, kl, targets)
    if with_gradient:
        at_picked, *at_others = torch.autograd.grad(total, inputs, materialize_grads=True)
        logits.mul_(at_others[0] / sums[0])
        if temperature != 1:
            logits.addcmul_(copies[1], at_others[1] / (sums[1] * temperature))
        logits.scatter_add_(1, columns, at_picked)
    return torch.stack([total, cross_entropy.sum(), kl.sum()]).detach()


class _AnyHead:
    """Goes through autograd, as for a head that peft has wrapped."""

    def __init__(self, forward: Callable[[Tensor], Tensor], trained: Sequence[Tensor], with_gradient: bool) -> None:
        self._forward, self._trained, self._with_gradient = forward, trained, with_gradient
        self.gradients = [torch.zeros_like(part, dtype=torch.float32) for part in trained]

    def logits(self, hidden: Tensor) -> Tensor:
        with torch.set_grad_enabled(self._with_gradient):
            self._hidden = hidden.detach().requires_grad_(self._with_gradient)
            self._output = self._forward(self._hidden)
        return self._output.detach().to(torch.float32, copy=True)

    def backward(self, gradient: Tensor) -> Tensor:
        inputs = [self._hidden, *self._trained]
        at_hidden, *rest = torch.autograd.grad(self._output, inputs, gradient.to(self._output), materialize_grads=True)
        for total, part in zip(self.gradients, rest, strict=True):
            total.add_(part)
        return at_hidden


class _LinearHead:
    """Adds to its gradients in place, and uses one buffer for all chunks' logits."""

    def __init__(self, head: nn.Linear, trained: Sequence[Tensor], rows: int) -> None:
        kind = head.weight.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
        self._head, self._trained, self._weight = head, trained, head.weight.detach().to(dtype)
        self._buffer = self._weight.new_empty(rows, len(self._weight))
        self.gradients = [torch.zeros_like(part, dtype=torch.float32) for part in trained]

    def logits(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden.to(self._weight.dtype)
        logits = torch.mm(self._hidden, self._weight.T, out=self._buffer[: len(hidden)]).float()
        return logits if self._head.bias is None else logits.add_(self._head.bias)

    def backward(self, gradient: Tensor) -> Tensor:
        narrow = gradient.to(self._weight.dtype)
        for part, total in zip(self._trained, self.gradients, strict=True):
            if part.ndim == 1:
                total.add_(gradient.sum(0))
            elif narrow.dtype == torch.float32:
                total.addmm_(narrow.T, self._hidden)
            else:
                total.add_(narrow.T @ self._hidden)
        return narrow @ self._weight


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # so that autograd takes them over without a copy
        return None, None, *(gradient.mul_(factor) for gradient in gradients)


@dataclass(frozen=True)
class ChunkedHead:
    module: nn.Module
    forward: Callable[[Tensor], Tensor]  # the module's own, without its hooks
    finish: Finish
    vocab_size: int

    def sums(self, hidden: Tensor, targets: Targets, objective: Objective, divisor: float) -> tuple[Tensor, Tensor]:
        """For [targets, width]: the objective over `divisor`, and the three sums that `_chunk` gives."""
        with_gradient = torch.is_grad_enabled()
        trained = [part for part in self.module.parameters() if part.requires_grad and with_gradient]
        rows = max(1, min(len(targets), CELLS.get(hidden.device.type, CELLS["cpu"]) // self.vocab_size))
        head: _LinearHead | _AnyHead
        if type(self.module) is nn.Linear:
            head = _LinearHead(self.module, trained, rows)
        else:
            head = _AnyHead(self.forward, trained, with_gradient)
        sums, at_hidden = torch.zeros(3, device=hidden.device), torch.zeros_like(hidden, dtype=torch.float32)
        with torch.no_grad():
            for start in range(0, len(targets), rows):
                part = slice(start, start + rows)
                logits = self.finish.apply_(head.logits(hidden[part]))
                slope = self.finish.slope(logits) if with_gradient else 1
                sums += _chunk(logits, targets[part], objective, with_gradient)
                if with_gradient:
                    at_hidden[part] = head.backward(logits if self.finish == Finish() else logits.mul_(slope))
        if not with_gradient:
            return sums[0] / divisor, sums
        return _KnownGradients.apply(sums[0], [at_hidden, *head.gradients], hidden, *trained) / divisor, sums
