"""Which processes each role runs in."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from hybridrl.config import Config, ConfigError
from hybridrl.config.checks import check_layout
from hybridrl.config.fields import with_values
from hybridrl.config.plan import trained_roles, workers_on_own_pools
from hybridrl.config.sections.model import PlacementConfig
from hybridrl.engine.device import detect_device
from hybridrl.single_controller import (
    InlineResourcePool,
    InlineWorkerGroup,
    RayResourcePool,
    RayWorkerGroup,
    Worker,
    WorkerGroup,
    ray_session,
)
from hybridrl.single_controller.cluster import accelerators_per_node, given_cluster
from hybridrl.single_controller.shared_folder import require_shared
from hybridrl.single_controller.shipping import in_ray_cache
from hybridrl.single_controller.timeline import TIMELINE_VARIABLES, check_timeline_file, write_timeline
from hybridrl.single_controller.variables import run_variables


def cuda_variables(config: Config) -> dict[str, str]:
    """What the back ends need set before a process first uses its GPU."""
    variables = {}
    if config.actor_rollout_ref.rollout.name == "sglang":  # It sets this for itself, and shares a communicator with us.
        variables["NCCL_CUMEM_ENABLE"] = "0"
    # Megatron overlaps these kinds of communication by the order of launches. FSDP2 needs several queues for its own.
    trained = [config.actor_rollout_ref.actor, *trained_roles(config).values()]
    splits = any(role.megatron.tensor_model_parallel_size * role.megatron.context_parallel_size > 1 for role in trained)
    if splits and all(role.strategy == "megatron" for role in trained):
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    return variables


class Placement:
    """Puts roles on workers, and starts Ray if need be.

    Attributes:
        config: The given one, with `trainer.device` and `trainer.n_gpus_per_node` resolved by the hardware.
        workers: How many the actor has.
    """

    def __init__(self, config: Config, stack: ExitStack) -> None:
        self._stack, trainer = stack, config.trainer
        stack.enter_context(run_variables(trainer.env_vars))
        if in_ray_cache(folder := Path(trainer.default_local_dir).expanduser().resolve()) and not trainer.dry_run:
            raise ConfigError(
                f"trainer.default_local_dir: {folder} is in the job's working directory, which Ray deletes when the "
                "job ends. Give an absolute path on a file system that every node mounts."
            )
        self._inline = trainer.launcher == "inline"
        self._timeline = trainer.timeline_file
        if self._timeline:
            if self._inline:
                raise ConfigError("trainer.timeline_file is Ray's, so it needs trainer.launcher=ray.")
            check_timeline_file(self._timeline)
            stack.enter_context(run_variables(TIMELINE_VARIABLES))
        files = {  # Workers may have another working directory.
            f"actor_rollout_ref.rollout.{key}": os.path.abspath(os.path.expanduser(file))
            for key, file in config.actor_rollout_ref.rollout.agent_files.items()
        }
        self.on_cluster = not self._inline and given_cluster(trainer.ray_address)
        if self.on_cluster and not trainer.dry_run:
            code = [file for file in files.values() if file.endswith(".py")]
            code += filter(None, [config.custom_reward_function.path])
            stack.enter_context(ray_session(trainer.ray_address, code=code))
            found = accelerators_per_node()  # The driver's own node often has none.
        else:
            local = detect_device()
            found = {} if local == "cpu" else {local: torch.accelerator.device_count()}

        device = next(iter(found), "cpu") if trainer.device == "auto" else trainer.device
        own, devices = workers_on_own_pools(config), found.get(device, 0)
        free = devices if self.on_cluster else devices - own
        per_node = trainer.n_gpus_per_node or (1 if self._inline else max(1, free))
        if not (self.on_cluster or trainer.dry_run):
            if device not in ("cpu", *found):
                raise ConfigError(f"trainer.device={device}, but PyTorch finds no such device on this machine.")
            if trainer.nnodes > 1:
                raise ConfigError(f"trainer.nnodes={trainer.nnodes} needs a cluster: set trainer.ray_address.")
            if devices and per_node > free:
                raise ConfigError(
                    f"trainer.n_gpus_per_node={per_node}, with {own} more workers on pools of their own, "
                    f"is more than this machine's {devices} {device} devices."
                )
        self.config = with_values(config, files | {"trainer.device": device, "trainer.n_gpus_per_node": per_node})
        check_layout(self.config)
        self._shared_shape = [per_node] * trainer.nnodes
        self.workers = sum(self._shared_shape)
        self.shared_pool: Any = None
        self.groups: list[WorkerGroup] = []
        self._pools: list[Any] = []

    def group(
        self, worker_cls: type[Worker], *args: Any, own: PlacementConfig | WorkerGroup | None = None, **kwargs: Any
    ) -> WorkerGroup:
        """Start `worker_cls(*args, **kwargs)` on every worker of a pool, and return the group that calls them.

        The pool is the actor's, unless `own` is a role's config section with `enable_resource_pool` set, or a group
        whose pool to share.
        """
        if isinstance(own, WorkerGroup):
            pool = own.pool
        elif own is not None and own.enable_resource_pool:
            pool = self._pool([own.n_gpus_per_node] * own.nnodes)
        else:
            pool = self.shared_pool = self.shared_pool or self._pool(self._shared_shape)
        self._pools.append(pool)
        self.groups.append((InlineWorkerGroup if self._inline else RayWorkerGroup)(pool, worker_cls, *args, **kwargs))
        return self.groups[-1]

    def clients(self, count: int, worker_cls: type[Worker], *args: Any) -> WorkerGroup:
        """Workers that only talk to servers, and so live in the driver."""
        self._pools.append(self._stack.enter_context(InlineResourcePool(count)))
        return InlineWorkerGroup(self._pools[-1], worker_cls, *args)

    def close_pool(self, pool: Any) -> None:
        """End its workers. A role that is placed there again gets new ones."""
        pool.close()
        self.groups = [group for group in self.groups if group.pool is not pool]
        self.shared_pool = None if pool is self.shared_pool else self.shared_pool

    def release(self) -> None:
        """End every worker. Ray stays, for the groups that are made next."""
        self.shared_pool, self.groups = None, []
        while self._pools:
            self._pools.pop().close()

    def _write_timeline(self) -> None:
        path, self._timeline = self._timeline, None
        if path:
            write_timeline(path)

    def _pool(self, shape: list[int]) -> Any:
        trainer = self.config.trainer
        if self._inline:
            return self._stack.enter_context(InlineResourcePool(1, trainer.device))
        self._stack.enter_context(
            ray_session(trainer.ray_address, min_cpus=self.workers + workers_on_own_pools(self.config))
        )
        timeouts = {
            "placement_timeout": trainer.placement_timeout,
            "collective_timeout": self.config.actor_rollout_ref.nccl_timeout,
            "call_timeout": trainer.call_timeout,
        }
        # Pools take turns, and so may each use every core, unless generation overlaps training.
        overlap = trainer.max_staleness and trainer.mode == "both" and not self.on_cluster
        rivals = self.workers + workers_on_own_pools(self.config) - sum(shape) if overlap else 0
        variables = cuda_variables(self.config) if trainer.device == "cuda" else {}
        pool = RayResourcePool(shape, trainer.device, rivals=rivals, variables=variables, **timeouts)
        self._stack.enter_context(pool)
        self._stack.callback(self._write_timeline)  # Before the workers end, with their last events.
        if self.on_cluster:
            require_shared(pool, trainer.default_local_dir, "trainer.default_local_dir")
        return pool
