import runpy
import sys
from pathlib import Path

import pytest

from hybridrl import algorithms
from hybridrl.reward import REWARD_MANAGERS

RECIPES = Path(__file__).parents[2] / "recipe"


@pytest.fixture
def execute(monkeypatch):
    """Run a recipe's file in this process, and forget what it registered."""
    for registry in (
        algorithms.ADV_ESTIMATORS,
        algorithms.POLICY_LOSSES,
        algorithms.SAMPLING_STRATEGIES,
        REWARD_MANAGERS,
    ):
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))

    def execute(name, argv=None):
        monkeypatch.setattr(sys, "argv", ["main.py", *(argv or ())])
        return runpy.run_path(str(RECIPES / name / "main.py"), run_name="recipe" if argv is None else "__main__")

    return execute
