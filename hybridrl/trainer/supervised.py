"""SFT, DPO and reward models: one update a step on examples from files, with no rollout."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor

from hybridrl.algorithms.losses.supervised import DPOLoss, Pairs, RewardModelLoss, SFTLoss
from hybridrl.config.commands.supervised import DPOConfig, RMConfig, SFTConfig, SupervisedConfig
from hybridrl.config.plan import counted, update_limit
from hybridrl.data.sampling.sampler import undone_on_error
from hybridrl.engine import LossFn
from hybridrl.engine.base import Head
from hybridrl.experience.examples import Examples
from hybridrl.experience.source import between_updates
from hybridrl.protocol import DataProto
from hybridrl.protocol.columns import Ragged
from hybridrl.runtime.console import say
from hybridrl.runtime.metrics import Metrics
from hybridrl.trainer.loop import Phase, Trainer
from hybridrl.trainer.preflight import check_back_ends, check_models
from hybridrl.trainer.updates import supervised_update
from hybridrl.workers import RefPolicyWorker
from hybridrl.workers.base import tokenizer_of
from hybridrl.workers.placement import Placement
from hybridrl.workers.ref_policy import reference_is_actor
from hybridrl.workers.supervised import SupervisedWorker

# For each example: an amount, and the count that it is a sum over. A data set's mean is the ratio of their totals.
Measures = dict[str, tuple[Tensor, Tensor]]


class SupervisedTrainer(Trainer):
    config: SupervisedConfig
    loss: LossFn
    core: tuple[str, ...] = ("loss",)  # The measures that are shown after a validation.
    head: Head = "tokens"

    def step(self) -> Metrics:
        with between_updates(), undone_on_error(self.sampler):
            epoch, positions = self.sampler.next_batch()
            batch = self.examples.batch(positions)
        batch = self.annotate(batch)
        lr = self.config.actor_rollout_ref.actor.optim.lr_at(self.global_step, self.total_steps)
        with self.recorder.timed("update_actor"):
            return supervised_update(batch, self.actor, self.loss, lr) | {"train/epoch": epoch}

    def annotate(self, batch: DataProto) -> DataProto:
        """Add what the loss reads besides the tokens."""
        return batch

    @abstractmethod
    def measure(self, output: Tensor, batch: DataProto, /) -> Measures:
        """What validation reports, from the loss's first output."""

    def validate(self) -> Metrics:
        metrics = {}
        for name in self.held_out:
            parts = [
                self.measure(self.actor.infer(batch, output=self.loss.outputs[0])["output"], batch)
                for batch in self._validation_batches(name)
            ]
            for measure in parts[0]:
                amounts, counts = (torch.cat([part[measure][i] for part in parts]).double() for i in (0, 1))
                mean, size, label = amounts.sum() / counts.sum(), len(counts), f"{name}/{measure}" if name else measure
                metrics[f"val-{'core' if measure in self.core else 'aux'}/{label}"] = mean.item()
                if measure in self.core:  # Over examples, since the tokens of one are not independent.
                    error = (amounts - mean * counts).norm() / counts.sum() * math.sqrt(size / max(1, size - 1))
                    metrics[f"val-aux/{label}/stderr"] = error.item()
        return metrics

    def _validation_batches(self, name: str | None) -> Iterator[DataProto]:
        examples, size = self.held_out[name], self.config.data.val_batch_size or self.config.data.train_batch_size
        for start in range(0, len(examples.dataset), size):
            yield examples.batch(range(len(examples.dataset))[start : start + size])

    def init_workers(self, placement: Placement) -> None:
        self.actor = placement.group(SupervisedWorker, self.config, self.head)

    @abstractmethod
    def _method(self) -> str: ...

    def _describe(self) -> list[str]:
        roles, trainer = self.config.actor_rollout_ref, self.config.trainer
        rows, tokens = update_limit(self.config, roles.actor, trainer.device)
        workers = counted(self.placement.workers, f"{trainer.device} worker")
        micro = counted(rows, "sequence") if rows else counted(tokens, "token")
        return [
            f"model    {roles.model.path} on {workers} ({trainer.launcher})",
            f"method   {self._method()}{', through LoRA' if roles.model.uses_lora else ''}",
            f"step     {counted(self.config.data.train_batch_size, 'example')} -> micro-batches of up to {micro}",
            f"folder   {trainer.default_local_dir}",
        ]

    def _set_up(self, stack: ExitStack) -> list[Phase]:
        config, data, placement = self.config, self.config.data, self.placement
        self.tokenizer = tokenizer = tokenizer_of(config.actor_rollout_ref.model)
        examples = functools.partial(Examples, config, data, tokenizer, for_classifier=self.head != "tokens")
        self.examples = examples(data.train_files)
        self.held_out = {name: examples(files, "val") for name, files in data.validation.items()}
        self.sampler, dataset = self.examples.sampler(), self.examples.dataset
        steps = config.trainer.total_training_steps or config.trainer.total_epochs * self.sampler.steps_per_epoch
        self._validates = bool(self.held_out)
        others = "".join(f", {each.dataset} for {name or 'validation'}" for name, each in self.held_out.items())
        say(f"data     {dataset} for training{others}; {steps} steps")
        say(*(f"columns  {layout}: {counted(count, 'row')}" for layout, count in dataset.layouts.items()))
        self.checkpoints.expect("data", ", ".join(data.train_files), dataset.identity())
        check_models(config, tokenizer, dataset.longest)
        check_back_ends(config, placement.workers, installed=not placement.on_cluster)
        return [Phase(self.step, steps)]

    def _start_workers(self, stack: ExitStack) -> int:
        self.init_workers(self.placement)
        return self.checkpoints.restore(self._roles(self.actor), {"data": self.sampler, "recipe": self})


class SFTTrainer(SupervisedTrainer):
    config: SFTConfig

    def __init__(self, config: SFTConfig) -> None:
        super().__init__(config)
        self.loss = SFTLoss(config.sft)

    def measure(self, log_probs: Tensor, batch: DataProto) -> Measures:
        """The likelihood, whichever loss is trained on."""
        sums, tokens = log_probs.sum(-1), batch["response_mask"].sum(-1)
        return {"loss": (-sums, tokens), "reply_probability": (sums.exp(), torch.ones_like(sums))}

    def _method(self) -> str:
        return f"SFT with the {self.config.sft.loss_type} loss"


class DPOTrainer(SupervisedTrainer):
    config: DPOConfig
    loss: DPOLoss
    core = ("loss", "accuracy", "chosen_likelier")

    def __init__(self, config: DPOConfig) -> None:
        super().__init__(config)
        self.loss = DPOLoss(config.dpo)
        self._held_out_reference: dict[tuple[str | None, int], Ragged] = {}

    def step(self) -> Metrics:
        metrics = super().step()
        if self._move_reference_if_due(self.actor):
            self._held_out_reference.clear()
        return metrics

    def annotate(self, batch: DataProto) -> DataProto:
        with self.recorder.timed("ref"):
            return batch.union(self.ref_policy.compute_ref_log_prob(batch).get())

    def measure(self, log_probs: Tensor, batch: DataProto) -> Measures:
        pairs = Pairs.of(log_probs, {name: batch[name] for name in self.loss.columns})
        return {name: (values, torch.ones_like(values)) for name, values in self.loss.measures(pairs).items()}

    def _validation_batches(self, name: str | None) -> Iterator[DataProto]:
        known = self._held_out_reference  # Until the reference moves.
        for number, batch in enumerate(super()._validation_batches(name)):
            if (name, number) not in known:
                known[name, number] = Ragged.from_dense(
                    self.ref_policy.compute_ref_log_prob(batch).get()["ref_log_prob"]
                )
            batch["ref_log_prob"] = known[name, number]
            yield batch

    def init_workers(self, placement: Placement) -> None:
        super().init_workers(placement)
        self._held_out_reference.clear()
        config, self.ref_policy = self.config, self.actor
        if not reference_is_actor(config):  # With no limit on the vocabulary, as the actor has none.
            self.ref_policy = placement.group(RefPolicyWorker, config, None, own=config.actor_rollout_ref.ref)

    def _method(self) -> str:
        return f"DPO with the {self.config.dpo.loss_type} loss and beta {self.config.dpo.beta:g}"


class RMTrainer(SupervisedTrainer):
    config: RMConfig
    loss: RewardModelLoss
    core, head = ("loss", "accuracy"), "values"

    def __init__(self, config: RMConfig) -> None:
        super().__init__(config)
        self.loss = RewardModelLoss(config.rm)

    def measure(self, values: Tensor, batch: DataProto) -> Measures:
        found = self.loss.measures(values, {name: batch[name] for name in self.loss.columns})
        return {name: (each, torch.ones_like(each)) for name, each in found.items()}

    def _method(self) -> str:
        return "a reward model, by the Bradley-Terry loss"
