"""transformers' Trainer with tokenkiln's batches and loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import Tensor
from transformers import Trainer

from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import warn
from tokenkiln.training.chunked_loss import Batch, StudentPass, isolates_packed_examples, student_logits
from tokenkiln.training.loss import IGNORED, Objective

_USUAL_ALPHA = 0.5


@dataclass(frozen=True)
class _Collator:
    dataset: Any  # None until a data loader is made
    unpack: bool

    def __call__(self, items: list[Batch]) -> Batch:
        rows = [len(item["boundaries"]) - 1 if self.unpack else 1 for item in items]
        return self.dataset.collate(items, self.unpack) | {"item_of_row": torch.repeat_interleave(torch.tensor(rows))}


def _own_dataset(dataset: Any) -> Any:
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    if not hasattr(dataset, "collate"):
        raise KilnError("DistillationTrainer takes a dataset from Workspace.dataset(), or else needs a data_collator.")
    return dataset


class DistillationTrainer(Trainer):
    """A Trainer for datasets from `Workspace.dataset`, which takes Trainer's own arguments too.

    `alpha` is the share of the KL in the loss: 0.5 by default, and 0 without a teacher. The logged `loss` is that mix.
    `eval_loss` is the cross-entropy alone and `eval_kl` the forward KL, both means over targets.
    """

    def __init__(
        self, *arguments: Any, alpha: float | None = None, divergence: str = "forward", **options: Any
    ) -> None:
        self._objective = Objective(_USUAL_ALPHA if alpha is None else alpha, divergence)
        self._needs_teacher = bool(alpha) or self._objective.divergence != "forward"
        collator = arguments[2] if len(arguments) > 2 else options.get("data_collator")
        super().__init__(*arguments, **options)
        if self.compute_loss_func or self.args.label_smoothing_factor:
            raise KilnError("label_smoothing_factor and compute_loss_func do not apply to the distillation loss.")
        self.args.remove_unused_columns = False  # the teacher's distributions are no argument of the model
        self.model_accepts_loss_kwargs = True  # so Trainer does not divide by the accumulation steps again
        if self.args.n_gpu > 1:
            self.args._n_gpu = 1  # DataParallel would cut the teacher's distributions apart from their labels
            self._train_batch_size = self.args.train_batch_size
            warn("one process trains on one GPU. To use all, start a process for each, as `accelerate launch` does.")
        if collator is None:
            self.data_collator = _Collator(None, unpack=not isolates_packed_examples(self.model))
        self._pass, self._sums = StudentPass(self.model), torch.zeros(5, dtype=torch.float64)
        if not self._pass.chunked:
            warn("this model's head cannot run apart from its layers, so the loss holds every position's logits.")

    def call_model_init(self, trial: Any = None) -> Any:
        """Make a new model with `model_init`, and set the loss up for that model."""
        model = super().call_model_init(trial)
        self._pass = StudentPass(model)
        return model

    @contextmanager
    def _collating(self, dataset: Any) -> Iterator[None]:
        """Use this dataset's own `collate` inside the block, since datasets differ in packing and teacher."""
        usual = self.data_collator
        if isinstance(usual, _Collator):
            self.data_collator = _Collator(_own_dataset(dataset), usual.unpack)
        try:
            yield
        finally:
            self.data_collator = usual

    def get_train_dataloader(self) -> Any:
        """Return the training data's loader, which makes batches with that dataset's `collate`."""
        with self._collating(self.train_dataset):
            return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the validation data's loader, which makes batches with that dataset's `collate`."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        with self._collating(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the test data's loader, which makes batches with that dataset's `collate`."""
        with self._collating(test_dataset):
            return super().get_test_dataloader(test_dataset)

    def create_accelerator_and_postprocess(self) -> None:
        """Set up accelerate, and turn FSDP on for CPUs too, where accelerate would silently use DDP."""
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        if self.args.fsdp_plugin_args and state.distributed_type == DistributedType.MULTI_CPU:
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.is_fsdp_enabled = True

    def _without_repeats(self, batch: Batch) -> Batch:
        """Mask the labels of the items that accelerate repeats to give every process a last batch."""
        loading = self.accelerator.gradient_state
        if self.args.world_size == 1 or not loading.end_of_dataloader or loading.remainder <= 0:
            return batch
        items = batch.get("item_of_row", torch.arange(len(batch["labels"]), device=batch["labels"].device))
        repeated = self.args.process_index * (items[-1] + 1) + items >= loading.remainder
        return {**batch, "labels": batch["labels"].masked_fill(repeated[:, None], IGNORED)}

    def get_batch_samples(self, batches: Iterator[Batch], count: int, device: torch.device) -> tuple[list[Batch], Any]:
        """Return one step's batches, and the number of targets in them over all processes."""
        samples = super().get_batch_samples(map(self._without_repeats, batches), count, device)[0]
        labels = [batch["labels"] if "labels_are_shifted" in batch else batch["labels"][:, 1:] for batch in samples]
        targets = torch.tensor(sum(int((each != IGNORED).sum()) for each in labels), device=device)
        return samples, self.accelerator.reduce(targets, "sum").clamp(min=1)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        """Return a batch's share of the step's mean loss over targets."""
        if self._needs_teacher and "teacher_mask" not in inputs:
            raise KilnError(
                "alpha and divergence need a teacher's distributions. Name the teacher: dataset(split, teacher=...)."
            )
        # Gradients are averaged over the processes, and should be summed.
        divisor = None if num_items_in_batch is None else float(num_items_in_batch) / self.args.world_size
        loss = self._pass(model, inputs, self._objective, divisor).loss
        return (loss, {"logits": student_logits(model, inputs)}) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        """Add a validation batch's losses to the running sums, and return its logits only if they are asked for."""
        batch = self._without_repeats(self._prepare_inputs(inputs))
        with self.compute_loss_context_manager():
            self._sums += self._pass(model, batch, Objective(), None).sums.cpu()
            return (None, None, None) if prediction_loss_only else (None, student_logits(model, batch), batch["labels"])

    def evaluation_loop(self, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """Evaluate with means over targets. Trainer's mean of batches would weigh a short example like a long one."""
        self._sums.zero_()
        output = super().evaluation_loop(*arguments, metric_key_prefix=metric_key_prefix, **options)
        sums = self.accelerator.reduce(self._sums.float().to(self.args.device), "sum")
        _, cross_entropy, kl, targets, taught = sums.tolist()
        for name, total, count in (("loss", cross_entropy, targets), ("kl", kl, taught)):
            if count:
                output.metrics[f"{metric_key_prefix}_{name}"] = total / count
        return output
