"""Random batches with ragged lengths, tool tokens inside responses, empty rows and scattered groups."""

import numpy as np
import torch
from hypothesis import strategies as st

seeds = st.integers(0, 2**31)


def random_batch(seed, rows=9, width=6):
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(*(shape or (rows, width)), generator=generator, dtype=torch.float64)

    mask = (torch.arange(width) < (uniform(rows, 1) * (width + 1)).floor()) & (uniform() > 0.2)
    mask[0, :2] = True
    old = -4 * uniform() - 0.05
    return {
        "uid": np.array([f"p{int(u * 4)}" for u in uniform(rows)], dtype=object),
        "response_mask": mask.long(),
        "token_level_rewards": (2 * uniform() - 1) * mask,
        "reward_baselines": uniform(rows),
        "values": uniform(),
        "returns": 3 * uniform() - 1,
        "vpreds": 3 * uniform() - 1,
        "advantages": 6 * uniform() - 3,
        "old_log_probs": old,
        "log_probs": (old + 4 * (uniform() - 0.5) * uniform(rows, 1)).clamp(max=-0.01),
        "ref_log_prob": old - uniform(),
        "rollout_log_probs": old + uniform() - 0.5,
        "rollout_is_weights": 0.5 + uniform(),
        "sum_pi_squared": (2 * old).exp() + uniform() / 10,
        "entropy": uniform(),
        "kl": uniform(),
        "reward_parts": np.array([{"format": u} for u in uniform(rows).tolist()]),
    }


def poisoned(batch, junk):
    """`batch` with `junk` at every masked position."""
    masked = batch["response_mask"] == 0
    return {
        name: value.masked_fill(masked, junk) if name != "response_mask" and value.ndim == 2 else value
        for name, value in batch.items()
    }


def positions(batch):
    """For each row, where the policy wrote."""
    return [row.nonzero().flatten().tolist() for row in batch["response_mask"]]


def assert_close(actual, expected, atol=1e-6):
    torch.testing.assert_close(actual.double(), torch.as_tensor(expected, dtype=torch.float64), atol=atol, rtol=1e-6)
