"""`trainer.dry_run`: the checks and the plan, with no worker, weights or data."""

from collections.abc import Collection

from hybridrl.config import Config, ConfigError
from hybridrl.config.plan import describe_plan
from hybridrl.errors import HybridRLError
from hybridrl.planner import describe_run
from hybridrl.trainer.console import say
from hybridrl.trainer.preflight import check_back_ends


def dry_run(config: Config, workers: int, columns: Collection[str]) -> None:
    try:
        check_back_ends(config, workers, installed=False)
        lines = describe_run(config, config.trainer.device, workers, columns)
    except ConfigError:
        raise
    except HybridRLError as error:  # The models may be on the cluster only.
        lines = [*describe_plan(config, config.trainer.device, workers), f"memory   is not planned. {error}"]
    say(*config.notices, *lines)
