"""Compute the head and the loss a few hundred targets at a time, so that no tensor holds every target's logits.

The loss cannot tell apart the tokens that are neither in the teacher's top k nor the label. So a target's logits are
summed up as a tiny vocabulary, on which the ordinary loss runs:

    logits     the  a   cat  dog  ...  zoo        the teacher stored `cat` and `the`, and the label is `dog`
    summary    cat  the  dog  (the log-sum-exp of all others)

Gradients are computed along with each chunk's loss, so no chunk is kept or computed again for the backward pass.
`StudentPass` puts all this in the place of the model's head, inside the model's own forward pass, so that DDP, FSDP,
peft and autocast all see an ordinary step.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenkiln.training.balance import Balance
from tokenkiln.training.dpo import PairObjective
from tokenkiln.training.loss import NEVER, Objective, Targets, target_losses, targets_of
from tokenkiln.training.probes import evaluating

CELLS = {"cpu": 2**25, "cuda": 2**26}  # logits in a chunk

Batch = Mapping[str, Tensor]
_SMALL, _HUGE = 2.0**-12, 2.0**40


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output. Granite scales it, and Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        """Scale and cap logits in place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """Return the transform's derivative at each logit, given the transformed logits."""
        return (transformed / self.cap).square_().neg_().add_(1).mul_(self.scale) if self.cap else self.scale


class Losses(NamedTuple):
    """The losses of some targets."""

    objective: Tensor  # summed, as is the KL
    cross_entropy: Tensor  # one for each target
    kl: Tensor


def _exponentials_(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Turn logits into multiples of their softmax in place. Return each target's sum and its log-sum-exp."""
    largest = logits.amax(1, keepdim=True)
    sums = logits.sub_(largest).exp_().sum(1, keepdim=True)
    return sums, largest + sums.log()


def _chunk(logits: Tensor, targets: Targets, objective: Objective, with_gradient: bool) -> Losses:
    """Return a chunk's losses. The objective's gradient replaces `logits`."""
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
        cross_entropy, kl = target_losses(plain, tempered, summed_up, objective.divergence, objective.beta)
        total = objective.total(cross_entropy, kl, targets)
    if with_gradient:
        at_picked, *at_others = torch.autograd.grad(total, inputs, materialize_grads=True)
        logits.mul_(at_others[0] / sums[0])
        if temperature != 1:
            logits.addcmul_(copies[1], at_others[1] / (sums[1] * temperature))
        logits.scatter_add_(1, columns, at_picked)
    return Losses(total.detach(), cross_entropy.detach(), kl.sum().detach())


class _AnyHead:
    """A head whose gradients come from autograd, as for one that peft has wrapped."""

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
    """A plain linear head. It adds to its gradients in place, and has one buffer for all chunks' logits."""

    def __init__(self, head: nn.Linear, trained: Sequence[Tensor], chunk_size: int) -> None:
        kind = head.weight.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
        self._head, self._trained, self._weight = head, trained, head.weight.detach().to(dtype)
        self._buffer = self._weight.new_empty(chunk_size, len(self._weight))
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
    """A model's output head, fused with the loss."""

    module: nn.Module
    forward: Callable[[Tensor], Tensor]  # the module's own, without its hooks
    transform: LogitTransform
    vocab_size: int

    def losses(self, hidden: Tensor, targets: Targets, objective: Objective | PairObjective) -> Losses:
        """Return the losses for hidden states of [targets, width]. Only the objective has a gradient."""
        if isinstance(objective, PairObjective):
            return self._pair_losses(hidden, targets, objective)
        with_gradient = torch.is_grad_enabled()
        trained = [part for part in self.module.parameters() if part.requires_grad and with_gradient]
        chunk_size = max(1, min(len(targets), CELLS.get(hidden.device.type, CELLS["cpu"]) // self.vocab_size))
        head: _LinearHead | _AnyHead
        if type(self.module) is nn.Linear:
            head = _LinearHead(self.module, trained, chunk_size)
        else:
            head = _AnyHead(self.forward, trained, with_gradient)
        at_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        total, cross_entropy, kl = at_hidden.new_zeros(()), at_hidden.new_zeros(len(targets)), at_hidden.new_zeros(())
        with torch.no_grad():
            for start in range(0, len(targets), chunk_size):
                part = slice(start, start + chunk_size)
                logits = self.transform.apply_(head.logits(hidden[part]))
                slope = self.transform.slope(logits) if with_gradient else 1
                own = _chunk(logits, targets[part], objective, with_gradient)
                total, cross_entropy[part], kl = total + own.objective, own.cross_entropy, kl + own.kl
                if with_gradient:
                    at_hidden[part] = head.backward(
                        logits if self.transform == LogitTransform() else logits.mul_(slope)
                    )
        if with_gradient:
            total = _KnownGradients.apply(total, [at_hidden, *head.gradients], hidden, *trained)
        return Losses(total, cross_entropy, kl)

    def _pair_losses(self, hidden: Tensor, targets: Targets, objective: PairObjective) -> Losses:
        """Run the head twice: a target's weight in the gradient is known only once its whole pair has been scored."""
        with torch.no_grad():
            cross_entropy = self.losses(hidden, targets, Objective(0)).cross_entropy
        total = objective(cross_entropy.requires_grad_()).to(hidden.device)
        (weights,) = torch.autograd.grad(total, cross_entropy)
        weighted = self.losses(hidden, replace(targets, weights=weights), Objective(0))
        return weighted._replace(objective=weighted.objective - weighted.objective.detach() + total.detach())


def _forward(model: Any, batch: Batch, **options: bool) -> Any:
    inputs = {name: batch[name] for name in ("input_ids", "position_ids", "attention_mask") if name in batch}
    if "node_ids" in batch:
        inputs = {"input_ids": batch["node_ids"], "position_ids": batch["node_positions"]}
    return model(**inputs, use_cache=False, **options)


def student_logits(model: Any, batch: Batch) -> Tensor:
    """Run a model on a batch in the ordinary way, and return all of its logits."""
    logits = _forward(model, batch).logits
    return logits[0, batch["node_of_token"]] if "node_ids" in batch else logits


def _places(batch: Batch, chosen: Tensor) -> Tensor:
    """Return where the model computes the chosen tokens of a batch, as indices into its flattened output."""
    return batch["node_of_token"][chosen] if "node_ids" in batch else chosen.flatten().nonzero()[:, 0]


@contextmanager
def _replaced(module: Any, forward: Callable[..., Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
    """Replace a module's `forward` inside the block, and yield the usual one. accelerate's hooks stay in place."""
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


def _learn_transform(model: Any) -> tuple[LogitTransform, int] | None:
    """Return a model's `LogitTransform` and vocabulary size, or None if it changes its head's output otherwise."""
    given: list[Tensor] = []

    def known(hidden: Tensor) -> Tensor:
        output = usual(hidden)
        values = torch.linspace(-60, 60, output.shape[-1], device=output.device)
        values[0], values[1] = _SMALL, _HUGE
        given.append(values)
        return values.clone().expand_as(output)

    if (head := model.get_output_embeddings()) is None:
        return None
    with _replaced(head, known) as usual, evaluating(model):
        logits = student_logits(model, {"input_ids": torch.ones(1, 1, dtype=torch.long, device=model.device)})[0, 0]
    if len(given) != 1 or logits.shape != given[0].shape:
        return None
    scale, largest = float(logits[0]) / _SMALL, float(logits[1])
    transform = LogitTransform(
        1.0 if abs(scale - 1) < 1e-6 else scale, largest if largest < _HUGE * scale / 2 else None
    )
    agrees = torch.allclose(transform.apply_(given[0]).to(logits.device), logits.float(), rtol=1e-5, atol=1e-5)
    return (transform, len(logits)) if agrees else None


def _from_logits(logits: Tensor, targets: Targets, objective: Objective | PairObjective) -> Losses:
    """Return the losses of a model whose head cannot run in chunks."""
    if isinstance(objective, PairObjective):
        cross_entropy, kl = target_losses(logits, logits, targets)
        total = objective(cross_entropy)
    else:
        tempered = logits / targets.temperature
        cross_entropy, kl = target_losses(logits, tempered, targets, objective.divergence, objective.beta)
        total = objective.total(cross_entropy, kl, targets)
    return Losses(total, cross_entropy.detach(), kl.sum().detach())


class BatchLoss(NamedTuple):
    """A batch's loss, and the figures from which means over many batches are made."""

    loss: Tensor
    cross_entropy: Tensor  # one for each target
    kl: Tensor  # summed over the targets that a teacher covers
    taught: Tensor  # the number of those targets


class StudentPass:
    """A student's forward pass with its loss. `chunked` says whether the model allows the chunked head."""

    def __init__(self, model: Any) -> None:
        self._model, self._learnt, self._balance = model, _learn_transform(model), Balance.of(model)
        self.chunked = self._learnt is not None

    def __call__(
        self, wrapped: Any, batch: Batch, objective: Objective | PairObjective, divisor: float | None
    ) -> BatchLoss:
        """Compute one batch's loss. `wrapped` is the model as Trainer calls it.

        The summed objective is divided by `divisor` or, without one, by the batch's number of targets or pairs. In
        training, a mixture of experts' balancing loss is added once for each of those.
        """
        predicting, targets = targets_of(batch, with_teacher=isinstance(objective, Objective) and objective.alpha > 0)
        places = _places(batch, predicting)
        count = objective.count if isinstance(objective, PairObjective) else len(targets)
        over = max(count, 1) if divisor is None else divisor
        balance = self._balance if self._model.training else None
        run = partial(_forward, wrapped, batch, **({"output_router_logits": True} if balance else {}))
        if self._learnt:
            output, loss, losses = self._in_chunks(run, places, targets, objective, over)
        else:
            output = run()
            losses = _from_logits(output.logits.flatten(0, 1).index_select(0, places).float(), targets, objective)
            loss = losses.objective / over
        if balance:
            is_real = batch.get("is_real", batch.get("attention_mask", torch.ones_like(predicting)))
            counts = torch.bincount(_places(batch, is_real.bool()), minlength=batch.get("node_ids", is_real).numel())
            loss = loss + balance(output.get("router_logits"), counts).to(loss.device) * count / over
        return BatchLoss(loss, losses.cross_entropy, losses.kl, targets.covered.sum())

    def _in_chunks(
        self,
        run: Callable[[], Any],
        places: Tensor,
        targets: Targets,
        objective: Objective | PairObjective,
        over: float,
    ) -> tuple[Any, Tensor, Losses]:
        """Call `run` with the loss in the place of the head. Return its output, the objective over `over`, and all."""
        assert self._learnt
        head, (transform, vocab_size) = self._model.get_output_embeddings(), self._learnt
        kept: dict[str, Any] = {}

        def loss_of(hidden: Tensor) -> Tensor:
            chosen, own = hidden.flatten(0, 1).index_select(0, places.to(hidden.device)), targets.to(hidden.device)
            kept["losses"] = losses = ChunkedHead(head, usual, transform, vocab_size).losses(chosen, own, objective)
            return (losses.objective / over).view(1, 1, 1).clone()  # FSDP warns of a view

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
            output = run()
        loss, losses = output.logits.float().sum(), kept["losses"]
        # FSDP rounds a layer's output to half precision, so the value comes from the head itself.
        return output, loss - loss.detach() + losses.objective.detach().to(loss.device) / over, losses
