"""The rollout's replicas as the training loop sees them. One that is lost is replaced, and no training is."""

import logging
from collections.abc import Callable
from typing import TypeVar

from hybridrl.config import Config
from hybridrl.protocol import DataProto
from hybridrl.resharding.manager import ReshardingManager, RolloutFailure, on_rollout
from hybridrl.single_controller import WorkerError, WorkerGroup
from hybridrl.trainer.placement import Placement
from hybridrl.workers.rollout import RolloutWorker

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Replicas(ReshardingManager):
    def __init__(self, config: Config, placement: Placement, actor_rollout: WorkerGroup) -> None:
        self.config, self._placement, self._actor = config, placement, actor_rollout
        self.replaced = 0
        super().__init__(actor_rollout, self._start(), config)

    def _start(self) -> WorkerGroup:
        rollout = self.config.actor_rollout_ref.rollout
        if rollout.placement == "colocated":
            return self._actor
        lora_rank = self._actor.lora_rank()
        if rollout.placement == "remote":
            return self._placement.clients(len(rollout.urls), RolloutWorker, self.config, lora_rank)
        return self._placement.group(RolloutWorker, self.config, lora_rank, own=rollout)

    def generate_sequences(self, prompts: DataProto) -> DataProto:
        """Each request has its seed, so one that is made again gives what it would have given."""
        while True:
            try:
                return self._generate(prompts)
            except RolloutFailure as failure:
                self._replace(failure)
                self.sync()

    def _generate(self, prompts: DataProto) -> DataProto:
        batch = on_rollout(self.rollouts.generate_sequences, prompts)
        if self.config.actor_rollout_ref.rollout.placement == "pool":
            try:
                kept = self._actor.adopt(batch)
            except WorkerError as error:
                if error.cause in ("OwnerDiedError", "ObjectLostError"):
                    raise RolloutFailure(str(error), cause="died") from None
                raise
            for name, column in kept.tensor_columns.items():
                batch[name] = column
        return batch

    def release(self) -> None:
        self._surviving(super().release)

    def sync(self) -> None:
        self._surviving(super().sync)

    def _surviving(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except RolloutFailure as failure:
                self._replace(failure)

    def _replace(self, failure: RolloutFailure) -> None:
        server_only = failure.cause == "RolloutLost"
        if self.replaced >= self.config.trainer.max_restarts or not (server_only or self.rollouts is not self._actor):
            raise failure
        self.replaced += 1
        logger.warning(
            "%s\nReplacing the rollout (%d of %d).", failure, self.replaced, self.config.trainer.max_restarts
        )
        try:
            if server_only:
                self.make_room()
                on_rollout(self.rollouts.revive_rollout)
            else:
                self.rollouts.pool.close()
            on_rollout(lambda: self.connect(self.rollouts if server_only else self._start()))
        except RolloutFailure as again:
            again.cause = again.cause if server_only else "died"  # A pool that was closed has nothing to revive.
            self._replace(again)
