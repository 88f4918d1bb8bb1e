"""The teachers of a distillation run, each for its own rows."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hybridrl.algorithms import masked_mean
from hybridrl.algorithms.losses.distillation import TOP_K
from hybridrl.config import Config, ConfigError
from hybridrl.config.sections.entries import teachers
from hybridrl.engine.base import TOKEN_COLUMNS
from hybridrl.errors import did_you_mean
from hybridrl.experience.collector import teacher_key_of
from hybridrl.experience.prompts import Prompts
from hybridrl.experience.served_teacher import ServedTeacher
from hybridrl.protocol import DataProto
from hybridrl.runtime.threads import in_background
from hybridrl.single_controller import WorkerGroup
from hybridrl.workers.placement import Placement
from hybridrl.workers.ref_policy import TeacherWorker, teacher_models

_ROWS_LOOKED_AT = 1000


class Teachers:
    def __init__(self, config: Config, tokenizer: Any, prompts: Prompts) -> None:
        """Checks what it can before any worker starts."""
        self._config, self._entries, self._vocabulary = config, teachers(config.distillation), len(tokenizer)
        loss = config.distillation.distillation_loss
        self._topk = min(loss.topk, self._vocabulary) if loss.loss_mode == TOP_K else 0
        self._numbers = {teacher.key: number for number, teacher in enumerate(self._entries.values())}
        if len(self._entries) == 1:  # As in verl, it teaches every row.
            self._numbers = {None: 0}
        elif (column := config.distillation.teacher_key) == "data_source":
            for source in sorted(prompts.sources):
                self._number(source, "The data")
        elif not any(teacher_key_of(task, column) for task in itertools.islice(prompts.train, _ROWS_LOOKED_AT)):
            raise ConfigError(
                f"distillation.teacher_key: the first rows have no column {column}, nor has their extra_info."
            )
        timeout = config.actor_rollout_ref.rollout.timeout
        self._served = {
            name: ServedTeacher(name, each, timeout, self._vocabulary)
            for name, each in self._entries.items()
            if each.url
        }
        for served in self._served.values():
            served.check(tokenizer, self._topk)
        self._groups: dict[str, WorkerGroup] = {}

    def start(self, placement: Placement) -> dict[str, WorkerGroup]:
        """They take turns on one pool. Under the exact KL, the actor's workers hold them themselves."""
        self._groups, distillation = {}, self._config.distillation
        for name, model in {} if distillation.is_exact else teacher_models(placement.config).items():
            own: Any = next(iter(self._groups.values()), distillation)
            self._groups[name] = placement.group(TeacherWorker, placement.config, self._vocabulary, model, own=own)
        return self._groups

    def _number(self, value: Any, origin: str) -> int:
        if (number := self._numbers.get(str(value), self._numbers.get(None))) is None:
            column, hint = self._config.distillation.teacher_key, did_you_mean(str(value), map(str, self._numbers))
            raise ConfigError(f"{origin} has the {column} {value!r}, which is the key of no teacher.{hint}")
        return number

    def ask(self, batch: DataProto, sampled_only: bool = False) -> Callable[[], DataProto]:
        """Adds the column `teacher`. The function returned waits for the columns that the loss reads."""
        values = batch["teacher_key" if "teacher_key" in batch else "data_source"]
        numbers = batch["teacher"] = np.array(list(map(self._number, values, batch["origin"])), np.int64)
        if self._config.distillation.is_exact:
            return DataProto
        tokens = batch.only(name for name in TOKEN_COLUMNS if name != "temperature")  # As in verl, a teacher's is 1.
        topk, waits = 0 if sampled_only else self._topk, []
        for number, name in enumerate(self._entries):
            if len(rows := tokens[numbers == number]):
                served = self._served.get(name)
                waits.append(
                    in_background(served.teach, rows, topk).result
                    if served
                    else self._groups[name].teach(rows, topk).get
                )

        def joined() -> DataProto:
            return DataProto.concat([wait() for wait in waits])[np.argsort(np.argsort(numbers, kind="stable"))]

        return joined

    def divergence(self, batch: DataProto, actor: WorkerGroup) -> torch.Tensor:
        """For each row, the KL per token from the actor to its teacher: exact, or from the sampled tokens."""
        taught = self.ask(batch, sampled_only=True)()
        if self._config.distillation.is_exact:
            kl = actor.compute_exact_kl(batch).get()["kl"]
        else:
            kl = actor.compute_log_prob(batch).get()["old_log_probs"] - taught["teacher_log_probs"]
        return masked_mean(kl, batch["response_mask"], -1)
