"""Episodes as rows of a batch."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import torch

from hybridrl.agent.episode import Episode, Sample
from hybridrl.config import Config
from hybridrl.engine.base import ROUTING
from hybridrl.protocol import DataProto
from hybridrl.protocol.columns import Ragged
from hybridrl.rollout.batch import results_to_batch


def episodes_to_batch(
    requests: Sequence[int], episodes: Sequence[Episode], tokenizer: Any, config: Config, with_images: bool = False
) -> DataProto:
    """A row for each sample, and an empty one for an episode that failed. `request` says whose a row is."""
    rows = [
        (request, part, episode, sample)
        for request, episode in zip(requests, episodes, strict=True)
        for part, sample in enumerate(episode.samples or [Sample([])])
    ]
    samples: list[Any] = [sample for *_, sample in rows]
    data = config.data
    width = data.max_response_length
    texts = ["\n".join(episode.texts) for _, _, episode, _ in rows]
    batch = results_to_batch(samples, samples, tokenizer, data.max_prompt_length, width, texts, with_images)
    batch["response_mask"] = Ragged.from_rows([sample.mask for sample in samples], width, dtype=torch.int64)
    batch["turn_rewards"] = Ragged.from_rows([sample.rewards for sample in samples], width, dtype=torch.float32)
    batch["truncated"] |= torch.tensor([episode.truncated for _, _, episode, _ in rows], dtype=torch.bool)
    batch["temperature"] = np.array([sample.temperature for sample in samples])
    batch["request"], batch["part"] = (np.array([row[i] for row in rows], np.int64) for i in range(2))
    if config.actor_rollout_ref.actor.router_replay.mode == "R3" and ROUTING not in batch:  # All have failed.
        batch[ROUTING] = [np.zeros((0, 0, 0), np.int16) for _ in rows]
    batch["messages"] = [episode.messages for _, _, episode, _ in rows]
    batch["outcome"] = [
        {"reward": e.reward, "error": e.error, "metrics": e.metrics, "extra_info": e.extra_info}
        | {"tools": {name: astuple(use) for name, use in e.tool_use.items()}}
        for _, _, e, _ in rows
    ]
    return batch
