"""transformers' Trainer with tokenkiln's batches and loss."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import Tensor
from transformers import Trainer

from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import say, warn
from tokenkiln.models.inference.routes import failure_of
from tokenkiln.training.chunked_loss import Batch, BatchLoss, StudentPass, student_logits
from tokenkiln.training.loss import IGNORED, Objective, targets_of
from tokenkiln.training.losses import USUAL_ALPHA, USUAL_BETA
from tokenkiln.training.probes import why_examples_mix
from tokenkiln.training.tree_attention import TreeAttention

SOURCE_LOSS = "loss_of/"  # in a metric's name, before the source's
KERNEL_DEVICES = ("cuda",)  # where variable-length attention is tried


@dataclass(frozen=True)
class _Collator:
    dataset: Any  # None until a data loader is made
    unpack: bool
    is_checked = True  # so the dataset's guard leaves it alone

    def __call__(self, items: list[Batch]) -> Batch:
        rows = [len(item["boundaries"]) - 1 if self.unpack else 1 for item in items]
        sources = self.dataset.source_of_tokens(items, self.unpack)
        extra = {"item_of_row": torch.repeat_interleave(torch.tensor(rows)), "source_of_token": sources}
        return self.dataset.collate(items, self.unpack) | extra | {"is_real": sources >= 0}


def _whole(dataset: Any) -> Any:
    return _whole(dataset.dataset) if isinstance(dataset, torch.utils.data.Subset) else dataset


def _own_dataset(dataset: Any) -> Any:
    if not hasattr(dataset := _whole(dataset), "collate"):
        raise KilnError("DistillationTrainer takes a dataset from Workspace.dataset(), or else needs a data_collator.")
    return dataset


class DistillationTrainer(Trainer):
    """A Trainer for datasets from `Workspace.dataset`, which takes Trainer's own arguments too.

    `alpha` is the share of the KL in the loss: 0.5 by default, and 0 without a teacher. The logged `loss` is that mix,
    and the logged `kl` its divergence alone.
    `eval_loss` is the cross-entropy alone and `eval_kl` the forward KL, both means over targets.
    `eval_loss_of/SOURCE` is the cross-entropy of one source's targets.
    """

    train_dataset: Any

    def __init__(
        self,
        *arguments: Any,
        alpha: float | None = None,
        divergence: str = "forward",
        beta: float = USUAL_BETA,
        **options: Any,
    ) -> None:
        self._objective = Objective(USUAL_ALPHA if alpha is None else alpha, divergence, beta)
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
        self._pass, self._batch_in_step = StudentPass(self.model), 0
        self._sums, self._by_source = torch.zeros(4, dtype=torch.float64), torch.zeros(2, 0, dtype=torch.float64)
        self._logged_kl = torch.zeros(2, device=self.args.device)  # its sum since the last log, and its targets
        if not self._pass.chunked:
            self._tell("this model's head cannot run apart from its layers, so the loss holds every position's logits.")
        why_unpacked = why_examples_mix(self.model, getattr(_whole(self.train_dataset), "packed_length", 0))
        if collator is None:
            self.data_collator = _Collator(None, unpack=bool(why_unpacked))
        if collator is None and why_unpacked:
            name = self.model.config.model_type
            self._tell(
                f"this {name} model is trained unpacked, with padding and no shared prefix, since {why_unpacked}."
            )
        self.tree_attention: TreeAttention | None = None
        if not why_unpacked:
            self._use_trees(self.model)

    def _tell(self, warning: str) -> None:
        if self.args.process_index == 0:
            warn(warning)

    def _use_trees(self, model: Any) -> None:
        """Train each batch as a prefix forest, with the kernel where that fits. Say what does not fit the model."""
        self.tree_attention = None
        if why := failure_of(lambda: setattr(self, "tree_attention", TreeAttention(model))):
            self._tell(f"this {model.config.model_type} model's prefixes are not shared in training, since {why}.")
        if not (attention := self.tree_attention) or self.args.device.type not in KERNEL_DEVICES:
            return
        dtype = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else model.dtype
        if why := failure_of(lambda: attention.use_kernel(self.args.device, dtype)):
            self._tell(f"attention is computed in blocks, since variable-length attention is off: {why}.")
        elif self.args.process_index == 0:
            say("training uses variable-length FlashAttention")

    def _as_forest(self, batch: Batch) -> AbstractContextManager[Batch]:
        """Return a context that gives the batch with its forest, and in which the model attends over that."""
        return self.tree_attention.over(batch) if self.tree_attention else nullcontext(batch)

    def call_model_init(self, trial: Any = None) -> Any:
        """Make a new model with `model_init`, and set the loss up for that model."""
        model = super().call_model_init(trial)
        self._pass = StudentPass(model)
        if getattr(self, "tree_attention", None):  # Trainer's __init__ calls this too
            self._use_trees(model)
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
        """Return the training data's loader. Where prefixes are shared, its rows keep such examples together."""
        given = self.train_dataset
        try:
            with self._collating(given):
                if self.tree_attention and isinstance(self.data_collator, _Collator) and hasattr(given, "in_families"):
                    self.train_dataset = given.in_families()
                return super().get_train_dataloader()
        finally:
            self.train_dataset = given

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
        fills = {"labels": IGNORED, "is_real": False}
        masked = {name: batch[name].masked_fill(repeated[:, None], fills[name]) for name in fills if name in batch}
        return {**batch, **masked}

    def get_batch_samples(self, batches: Iterator[Batch], count: int, device: torch.device) -> tuple[list[Batch], Any]:
        """Return one step's batches, and the number of targets in them over all processes."""
        self._batch_in_step = self.args.process_index
        samples = super().get_batch_samples(map(self._without_repeats, batches), count, device)[0]
        count_here = torch.tensor(sum(map(self._count, samples)), device=device)
        return samples, self.accelerator.reduce(count_here, "sum").clamp(min=1)

    def _count(self, batch: Batch) -> int:
        """Return how many of the things that the loss is a mean over a batch has."""
        labels = batch["labels"] if "labels_are_shifted" in batch else batch["labels"][:, 1:]
        return int((labels != IGNORED).sum())

    def _divisor(self, count_in_step: Tensor | None) -> float | None:
        """Return what a batch's loss is divided by. Gradients are averaged over the processes, and should be summed."""
        return None if count_in_step is None else float(count_in_step) / self.args.world_size

    def training_step(self, model: Any, inputs: Batch, *arguments: Any, **options: Any) -> Tensor:
        """Compute a batch's gradients. Its dropout follows from its place in the run, whichever process has it."""
        place = np.random.SeedSequence([self.args.seed, self.state.global_step, self._batch_in_step])
        torch.manual_seed(int(place.generate_state(1)[0]))
        self._batch_in_step += self.args.world_size
        with self._as_forest(inputs) as batch:
            return super().training_step(model, batch, *arguments, **options)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        """Return a batch's share of the step's mean loss over targets."""
        if self._needs_teacher and "teacher_mask" not in inputs:
            raise KilnError(
                "alpha and divergence need a teacher's distributions. Name the teacher: dataset(split, teacher=...)."
            )
        result = self._pass(model, inputs, self._objective, self._divisor(num_items_in_batch))
        self._logged_kl += torch.stack([result.kl, result.taught]).to(self._logged_kl)
        return (result.loss, {"logits": student_logits(model, inputs)}) if return_outputs else result.loss

    def _means(self) -> dict[str, Tensor]:
        """Return what is logged beside a training loss, each as its sum since the last entry and its count."""
        return {"kl": self._logged_kl}

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """Log as Trainer does, with the mean divergence since the last entry beside a training loss."""
        for name, sums in self._means().items() if "loss" in logs else ():
            total, count = self.accelerator.reduce(sums, "sum").tolist()
            sums.zero_()
            if count:
                logs[name] = total / count
        super().log(logs, *arguments, **options)

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        """Add a validation batch's losses to the running sums, and return its logits only if they are asked for."""
        given = self._without_repeats(self._prepare_inputs(inputs))
        with self.compute_loss_context_manager(), self._as_forest(given) as batch:
            result = self._pass(model, batch, Objective(), None)
            logits = None if prediction_loss_only else student_logits(model, batch)
        self._add_to_sums(batch, result)
        return (None, None, None) if prediction_loss_only else (None, logits, batch["labels"])

    def _add_to_sums(self, batch: Batch, result: BatchLoss) -> None:
        losses = result.cross_entropy.cpu().double()
        self._sums += torch.tensor([float(losses.sum()), len(losses), float(result.kl), int(result.taught)])
        if self._by_source.numel() and "source_of_token" in batch:
            sources = batch["source_of_token"][targets_of(batch, with_teacher=False)[0]].cpu()
            self._by_source.index_add_(1, sources, torch.stack([losses, torch.ones_like(losses)]))

    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        """Evaluate with means over targets. Trainer's mean of batches would weigh a short example like a long one."""
        collator = getattr(dataloader, "collate_fn", None)
        sources = collator.dataset.sources if isinstance(collator, _Collator) else []
        self._sums.zero_()
        self._by_source = torch.zeros(2, len(sources), dtype=torch.float64)
        output = super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        sums = torch.cat([self._sums.view(2, 2), self._by_source.T]).float().to(self.args.device)
        names = ["loss", "kl", *(f"{SOURCE_LOSS}{source}" for source in sources)]
        for name, (total, count) in zip(names, self.accelerator.reduce(sums, "sum").tolist(), strict=True):
            if count:
                output.metrics[f"{metric_key_prefix}_{name}"] = total / count
        return output
