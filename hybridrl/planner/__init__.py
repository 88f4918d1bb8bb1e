"""What a run will need, from its models' configs alone: placement, batches, memory and the bytes of a sync."""

import copy
from collections.abc import Collection

from hybridrl.config import Config
from hybridrl.config.plan import describe_plan
from hybridrl.planner import report
from hybridrl.planner.advice import advise
from hybridrl.planner.plan import Planner

__all__ = ["describe_run"]


def describe_run(config: Config, device: str, workers: int, columns: Collection[str] | None = None) -> list[str]:
    """The lines that `trainer.dry_run` prints, for `workers` on the actor's pool.

    `columns` names what the loop reads of its models, if that is more than the algorithm's keys say.
    """
    config = copy.deepcopy(config)
    config.trainer.n_gpus_per_node = max(1, workers // config.trainer.nnodes)
    planner = Planner(device, columns)
    plan = planner.plan(config)
    return [
        *describe_plan(config, device, workers),
        *report.placement(plan),
        *(line for pool in plan.pools for line in report.memory(pool)),
        report.sync(plan),
        *report.verdict(plan, advise(planner, plan) if plan.excess else None),
    ]
