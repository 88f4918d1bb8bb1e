"""Supervised steps before reinforcement learning."""

from dataclasses import dataclass

from hybridrl.options import Section


@dataclass
class WarmupConfig(Section):
    pass
