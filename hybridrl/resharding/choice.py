"""Which transport carries the weights."""

from hybridrl.config import Config


def choose_transport(config: Config, reachable: bool = True) -> str:
    """`reachable` says that the rollout has our receiver, and a route to the trainer."""
    rollout = config.actor_rollout_ref.rollout
    if rollout.sync.transport != "auto":
        return rollout.sync.transport
    return rollout.transports[0] if reachable else "checkpoint"
