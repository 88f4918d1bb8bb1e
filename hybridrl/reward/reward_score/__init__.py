"""The built-in scorers, in the modules and with the arguments of `verl.utils.reward_score`."""

from hybridrl.reward.functions import default_compute_score

__all__ = ["default_compute_score"]
