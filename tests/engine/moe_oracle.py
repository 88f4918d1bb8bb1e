"""Routing by given experts in a plain padded forward pass, with each family's gate written out."""

import numpy as np
import torch

from tests.oracle import plain_outputs


def blocks(model):
    return [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]


def random_routes(model, batch, among=4, seed=0):
    """Rows 0 and 1 have the same, row 2 leaves them within the prompt, one stops early, and one has none."""
    random, layers = np.random.default_rng(seed), len(blocks(model))
    lengths = (batch["attention_mask"].sum(1) - 1).tolist()
    routes = [random.random((n, layers, among)).argsort()[..., :2].astype(np.int16) for n in lengths]
    routes[1], routes[2][:3] = routes[0], routes[0][:3, :, ::-1]
    routes[4], routes[5] = routes[4][:5], None
    return routes


def with_routes(batch, routes):
    column = np.empty(len(routes), object)
    for i, each in enumerate(routes):
        column[i] = each
    batch = batch.select_idxs(list(range(len(batch))))
    batch["routed_experts"] = column
    return batch


def routed_outputs(model, batch, routes):
    config, mask = model.config, batch["attention_mask"]
    given = torch.full((*mask.shape, len(blocks(model)), 2), -1)
    for row, start, each in zip(given, mask.argmax(1).tolist(), routes, strict=True):
        if each is not None:
            row[start : start + len(each)] = torch.from_numpy(each.copy())

    def reroute(block, experts):
        def hook(_, args):
            states, own, _ = args
            chosen = torch.where(experts < 0, own, experts)
            logits = states @ block.gate.weight.T
            deepseek = config.model_type == "deepseek_v3"
            weights = (logits.sigmoid() if deepseek else logits.softmax(-1)).gather(1, chosen)
            if getattr(config, "norm_topk_prob", True):
                weights = weights / weights.sum(1, keepdim=True)
            return states, chosen, weights * (config.routed_scaling_factor if deepseek else 1)

        return block.experts.register_forward_pre_hook(hook)

    hooks = [reroute(block, given[:, :, i].flatten(0, 1)) for i, block in enumerate(blocks(model))]
    outputs = plain_outputs(model, batch)
    for hook in hooks:
        hook.remove()
    return outputs


@torch.no_grad()
def chosen_experts(model, tokens):
    """Sorted within each token and layer."""
    seen = []
    hooks = [block.experts.register_forward_pre_hook(lambda _, args: seen.append(args[1])) for block in blocks(model)]
    model(torch.as_tensor(tokens)[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1).sort().values.numpy()
