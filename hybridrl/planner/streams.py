"""The largest micro-batch of a pass, if every prompt and response is as long as it may be."""

import math
from typing import NamedTuple

import numpy as np

from hybridrl.config import Config
from hybridrl.config.plan import MicroLimit
from hybridrl.engine.hf.optional_kernels import is_flash
from hybridrl.engine.tree.attention import tile_size
from hybridrl.engine.tree.sequences import has_few_copies
from hybridrl.planner.roles import Role


class Stream(NamedTuple):
    """All of one micro-batch, which the ranks of a context group share."""

    tokens: int
    scored: int  # Those that need an output.
    keys: int  # Attention copies a token's key and value for each tile or sequence that sees it.
    pairs: int  # The cells of attention's masks; 0 if it needs none.
    micro_batches: int  # In the whole pass.


def largest_stream(config: Config, role: Role, prompts: int, limit: MicroLimit, shuffled: bool = False) -> Stream:
    """`prompts` is how many of them the pass covers, over all ranks."""
    prompt, response = config.data.max_prompt_length, config.data.max_response_length - 1
    samples, (rows, budget) = config.actor_rollout_ref.rollout.n, limit
    own, budget = math.ceil(prompts * samples / role.data), budget * role.context
    packed = role.on_megatron or (role.model.use_remove_padding and role.architecture.packs)
    shares = packed and role.shares_prefixes and not shuffled
    group = min(samples, own, rows or own) if shares else 1

    def length(sequences: int) -> int:
        return math.ceil(sequences / group) * prompt + sequences * response

    tokens = length(min(rows, own)) if rows else max(length(1), min(budget, length(own)))
    count = math.ceil(own / rows if rows else length(own) / tokens)
    positions = np.resize(np.r_[:prompt, np.tile(np.arange(prompt, prompt + response), group)], tokens)
    scored = own if role.head == "score" else int((positions >= prompt - 1).sum())
    if not packed:
        return Stream(tokens, scored, tokens, tokens * length(1), count)
    if role.on_transformer_engine:
        return Stream(tokens, scored, tokens, 0, count)
    model = role.architecture
    if role.device == "cpu" and not model.softcap:  # Our own kernel.
        return Stream(tokens, scored, tokens, 0, count)
    package = role.device == "cuda" and not role.on_megatron and is_flash(role.model.attention)
    if package or (role.device == "cuda" and role.width == 2 and not model.softcap and has_few_copies(positions)):
        starts = np.flatnonzero(np.diff(positions) != 1) + 1
        return Stream(tokens, scored, tokens + int(positions[starts].sum()), 0, count)
    keys = pairs = start = 0
    while start < tokens:  # As `TreeAttention` cuts its tiles.
        ancestors = int(positions[start])
        own = min(tokens - start, tile_size(ancestors, role.device))
        keys, pairs, start = keys + ancestors + own, pairs + own * (ancestors + own), start + own
    return Stream(tokens, scored, keys, pairs, count)
