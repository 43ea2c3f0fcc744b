"""The trainer for `loss: dpo`. It holds one model, which is its own reference before the first step."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import progress
from tokenkiln.training.chunked_loss import Batch, BatchLoss
from tokenkiln.training.dpo import PairObjective
from tokenkiln.training.loss import IGNORED, Objective, targets_of
from tokenkiln.training.pair_dataset import PairDataset
from tokenkiln.training.probes import evaluating
from tokenkiln.training.trainer import DistillationTrainer

Keep = Callable[[str, int, float], None]  # is given a split, an entry, and its newly computed reference

# What rounding can do to an answer's log-probability, in nats, over the root of its number of tokens.
_ROUNDING = {"float32": 0.02, "half": 0.25}
_TIE = 1e-3  # nats
_ROWS_AT_ONCE = 16  # for each process: the most that a killed run loses


def turn_off_dropout(model: nn.Module) -> None:
    """Make training compute what evaluation does. The model's config, and so what is saved, stays as it is."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if type(value) is float and any(word in name for word in ("dropout", "layerdrop", "jitter")):
                setattr(module, name, 0.0)


class _BeforeFirstStep(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._action()


class PairTrainer(DistillationTrainer):
    """A Trainer for a `PairDataset`, whose loss is a mean over a step's pairs. One process must have `keep`.

    It logs the `margin` beside the loss, and `eval_accuracy`, `eval_margin` and `eval_dpo_loss` for held-out pairs.
    `eval_loss` is the cross-entropy of their chosen answers.
    """

    def __init__(self, *, student: str, beta: float, keep: Keep | None, **options: Any) -> None:
        turn_off_dropout(options["model"])
        super().__init__(alpha=0, **options)
        self._student, self._beta, self._keep = student, beta, keep
        self._logged_margin = torch.zeros(2, device=self.args.device)  # its sum since the last log, and its pairs
        self._pair_sums = torch.zeros(4, device=self.args.device)  # of accuracy, margin and loss, and the pairs
        # Only then is the model on its devices, and computing in the precision of training.
        self.add_callback(_BeforeFirstStep(self._compute_reference))

    def _compute_reference(self) -> None:
        for data in filter(None, (self.train_dataset, self.eval_dataset)):
            is_missing = np.isnan(data.reference).reshape(-1, 2).any(1)
            pairs = np.array([entry // 2 for row in data.rows for entry in row[::2]], np.int64)
            rows, at_once = data.rows_of(pairs[is_missing[pairs]]), _ROWS_AT_ONCE * self.args.world_size
            label = f"train {self._student}: reference"
            with evaluating(self.model), progress(label, int(is_missing.sum()), "pairs") as advance:
                for first in range(0, len(rows), at_once):
                    entries = [entry for row in rows[first : first + at_once] for entry in row]
                    data.reference[entries] = self._logprobs(data, rows[first : first + at_once])
                    if self._keep:
                        for entry in entries:
                            self._keep(data.split, entry, float(data.reference[entry]))
                        advance(len(entries) // 2)

    @torch.no_grad()
    def _logprobs(self, data: PairDataset, rows: list[list[int]]) -> np.ndarray:
        """Return the log-probability of each answer in these rows. FSDP needs as many passes in every process."""
        found, count = [torch.zeros(len(row), device=self.args.device) for row in rows], self.args.world_size
        for turn in range(math.ceil(len(rows) / count)):
            number = turn * count + self.args.process_index
            with self._collating(data):
                given = self._prepare_inputs(self.data_collator([data.item_of(rows[min(number, len(rows) - 1)])]))
            with self.compute_loss_context_manager(), self._as_forest(given) as batch:
                result = self._pass(self.model, batch, Objective(0), None)
            if number < len(rows):
                found[number] += PairObjective(batch, self._beta).logprobs(result.cross_entropy).to(self.args.device)
        logprobs = self.accelerator.reduce(torch.cat(found), "sum").cpu().numpy()
        if not np.isfinite(logprobs).all():
            raise KilnError(
                f"students.{self._student}: its starting model gives logits that are not finite. Try dtype: float32."
            )
        return logprobs

    def _count(self, batch: Batch) -> int:
        return PairObjective(batch, self._beta).count

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        """Return a batch's share of the step's mean loss over pairs."""
        objective = PairObjective(inputs, self._beta)
        result = self._pass(model, inputs, objective, self._divisor(num_items_in_batch))
        if self.state.global_step == 0 and objective.count:
            self._require_ln_2(objective, result.cross_entropy)
        self._logged_margin[0] += objective.margins(result.cross_entropy).sum()
        self._logged_margin[1] += objective.count
        return result.loss

    def _require_ln_2(self, objective: PairObjective, cross_entropy: Tensor) -> None:
        """Raise an error unless the student starts as its reference, which makes the first loss ln 2."""
        is_half = self.args.bf16 or self.args.fp16 or self.model.dtype != torch.float32
        apart = (objective.log_ratios(cross_entropy).abs() / objective.lengths.sqrt())[objective.lengths > 0]
        if not apart.median() <= _ROUNDING["half" if is_half else "float32"]:
            raise KilnError(
                f"students.{self._student}: its first loss is {objective(cross_entropy) / objective.count:.4f}, and "
                "must be ln 2 = 0.6931. The model does not give the answers the log-probabilities that are stored for "
                "it. Remove any option that adds noise in training, such as args.neftune_noise_alpha."
            )

    def _means(self) -> dict[str, Tensor]:
        return {"margin": self._logged_margin}

    def _add_to_sums(self, batch: Batch, result: BatchLoss) -> None:
        objective, is_chosen = PairObjective(batch, self._beta), batch["answer_of_token"] % 2 == 0
        margins = objective.margins(result.cross_entropy)
        if not margins.isnan().any():  # an untrained baseline has no reference
            wins = torch.where(margins.abs() < self._beta * _TIE, 0.5, (margins > 0).float())
            sums = [wins.sum(), margins.sum(), objective(result.cross_entropy), wins.new_tensor(len(wins))]
            self._pair_sums += torch.stack(sums)
        losses = result.cross_entropy[is_chosen[targets_of(batch, with_teacher=False)[0]]]
        chosen = {**batch, "labels": batch["labels"].masked_fill(~is_chosen, IGNORED)}
        super()._add_to_sums(chosen, result._replace(cross_entropy=losses))

    def evaluation_loop(self, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """Evaluate, with means over the pairs. One with no margin counts as half right."""
        self._pair_sums.zero_()
        output = super().evaluation_loop(*arguments, metric_key_prefix=metric_key_prefix, **options)
        *sums, pairs = self.accelerator.reduce(self._pair_sums, "sum").tolist()
        for name, total in zip(("accuracy", "margin", "dpo_loss"), sums, strict=True) if pairs else ():
            output.metrics[f"{metric_key_prefix}_{name}"] = total / pairs
        return output
