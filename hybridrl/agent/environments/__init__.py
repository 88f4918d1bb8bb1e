"""Loops for the environments of other packages. None imports its package until it is used."""

from hybridrl.agent.environments import gym, openenv, reasoning_gym, skyrl_gym, verifiers

__all__ = ["gym", "openenv", "reasoning_gym", "skyrl_gym", "verifiers"]
