"""Responses to prompts that a recipe makes as it runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hybridrl.experience.collector import Collector
from hybridrl.experience.prompts import Prompts
from hybridrl.protocol import DataProto
from hybridrl.runtime.metrics import Recorder

_FIRST_STREAM, _CALLS_IN_A_STEP = 2**61, 2**20  # Between the epochs' streams and validation's.


class FurtherPrompts:
    def __init__(self, collector: Collector, prompts: Prompts) -> None:
        self._collector, self._prompts, self._calls = collector, prompts, Counter[int]()

    def generate(
        self, prompts: Sequence[Any], n: int, temperature: float | None, step: int, recorder: Recorder
    ) -> DataProto:
        """The seeds follow from the step and the call's place in it, so a resumed run samples the same."""
        if isinstance(prompts, str) or not len(prompts) or n < 1:
            raise ValueError("generate takes a list of one or more prompts, and an n from 1.")
        rows = [dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt} for prompt in prompts]
        rollout = self._collector.config.actor_rollout_ref.rollout
        heat = rollout.temperature if temperature is None else temperature
        samples = [self._collector.sampling(heat, rollout.top_k, rollout.top_p)] * n
        self._calls = Counter({step: self._calls[step] + 1})
        stream = _FIRST_STREAM + step * _CALLS_IN_A_STEP + self._calls[step]
        return self._collector.collect(self._prompts.tasks_of(rows), samples, stream, recorder)
