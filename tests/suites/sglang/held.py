"""The parameters that SGLang's workers hold, and those that they should."""

import re

import torch
from safetensors.torch import load_file

from hybridrl.rollout import GenerationRequest, SamplingParams
from tests.rollout.contract import run


def dumping_to(folder):
    """Options of the server."""
    hook = {"target_modules": ["model", "logits_processor"], "hook_factory": "parameter_dump:make_hook"}
    return {"forward_hooks": [hook | {"config": {"folder": str(folder)}}]}


def worker_share(checkpoint, rank, ranks):
    """SGLang's layout: split along the outputs or the inputs, fused, and the vocabulary padded to 64 rows."""
    tensors = {"lm_head.weight": checkpoint["model.embed_tokens.weight"]} | checkpoint
    for name, tensor in tensors.items():
        if re.search("embed_tokens|lm_head", name):
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % 64))
        if re.search("_proj|embed_tokens|lm_head", name):
            tensors[name] = tensor.chunk(ranks, int(bool(re.search("o_proj|down_proj", name))))[rank]
    for fused, parts in {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            tensors[name.replace(parts[0], fused)] = torch.cat([tensors.pop(name.replace(parts[0], p)) for p in parts])
    for stacked, part in {"w13_weight": "gate_up_proj.weight", "w2_weight": "down_proj.weight"}.items():
        for layer in [name.removesuffix(f"0.{part}") for name in tensors if name.endswith(f"experts.0.{part}")]:
            count = sum(name.startswith(layer) and name.endswith(part) for name in tensors)
            tensors[layer + stacked] = torch.stack([tensors.pop(f"{layer}{i}.{part}") for i in range(count)])
    return tensors


def assert_holds(rollout, folder, checkpoint):
    for file in folder.iterdir():
        file.unlink()
    run(rollout, [GenerationRequest([1, 5], SamplingParams(2))])
    rollout.sleep()  # It answers only once every worker is through its last pass.
    rollout.wake()
    for rank in range(rollout.ranks):
        held = load_file(folder / f"{rank}-model.safetensors") | load_file(folder / f"{rank}-lm_head.safetensors")
        held = {name: tensor for name, tensor in held.items() if not name.endswith(("k_scale", "v_scale"))}
        expected = worker_share(checkpoint, rank, rollout.ranks)
        assert held.keys() == expected.keys()
        for name, tensor in expected.items():
            assert held[name].dtype == tensor.dtype and torch.equal(held[name].float(), tensor.float()), name
