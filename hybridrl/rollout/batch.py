"""Generation results as verl's batch fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hybridrl.engine.base import IMAGES, ROUTING
from hybridrl.protocol import DataProto
from hybridrl.protocol.columns import Ragged
from hybridrl.rollout.base import GenerationRequest, GenerationResult

TOPK_COLUMNS = {"rollout_topk_ids": np.int32, "rollout_topk_log_probs": np.float32}
# What workers read and the driver does not: a method that generates names these in its `stores`.
BULK_COLUMNS = ("prompts", "responses", "rollout_log_probs", "weight_versions", ROUTING, IMAGES, *TOPK_COLUMNS)


def results_to_batch(
    requests: Sequence[GenerationRequest],
    results: Sequence[GenerationResult],
    tokenizer: Any,
    prompt_width: int,
    response_width: int,
    texts: list[str] | None = None,
    with_images: bool = False,
    topk: int = 0,
) -> DataProto:
    pad = tokenizer.pad_token_id
    prompts = Ragged.from_rows(
        [r.prompt_ids for r in requests], prompt_width, dtype=torch.int64, fill=pad, pad_left=True
    )
    responses = Ragged.from_rows([r.token_ids for r in results], response_width, dtype=torch.int64, fill=pad)
    log_probs = Ragged.from_rows([r.log_probs for r in results], response_width, dtype=torch.float32)
    tensors = {
        "prompts": prompts,
        "responses": responses,
        "attention_mask": Ragged.mask(
            prompts.starts, prompts.lengths + responses.lengths, prompt_width + response_width
        ),
        "response_mask": Ragged.mask(responses.starts, responses.lengths, response_width),
        "rollout_log_probs": log_probs,
        "weight_versions": Ragged.from_rows([r.versions for r in results], response_width, dtype=torch.int32, fill=-1),
        "prompt_length": torch.from_numpy(prompts.lengths),
        "response_length": torch.from_numpy(responses.lengths),
        "truncated": torch.tensor([r.finish_reason != "stop" for r in results], dtype=torch.bool),
    }
    others: dict[str, Any] = {
        "response_text": texts or [tokenizer.decode(r.token_ids, skip_special_tokens=True) for r in results]
    }
    if with_images:
        others[IMAGES] = [tuple(r.images) for r in requests]
    if topk:
        pairs = [np.array(r.likeliest, np.float64).reshape(-1, topk, 2) for r in results]
        for side, (name, dtype) in enumerate(TOPK_COLUMNS.items()):
            others[name] = [row[..., side].astype(dtype) for row in pairs]
    if routed := [r.routed_experts for r in results if r.routed_experts is not None]:
        # A request that was aborted before its first token has routed none.
        chosen = (routed[0][:0] if r.routed_experts is None else r.routed_experts for r in results)
        others[ROUTING] = [np.asarray(row, dtype=np.int16) for row in chosen]
    return DataProto.from_dict(tensors, others)  # type: ignore[arg-type]
