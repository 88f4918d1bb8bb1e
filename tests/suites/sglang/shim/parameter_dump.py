"""A hook for SGLang's `--forward-hooks`, by which tests read each worker's parameters. It replaces nothing."""

from pathlib import Path

import torch.distributed as dist
from safetensors.torch import save_file


def make_hook(config):
    def hook(module, args, output):
        """A pass writes the file of its part of the model, unless that is there."""
        part, module = ("lm_head", args[2]) if type(module).__name__ == "LogitsProcessor" else ("model", module)
        path = Path(config["folder"], f"{dist.get_rank()}-{part}.safetensors")
        if not path.exists():
            save_file({name: value.detach().clone() for name, value in module.named_parameters(part)}, path)

    return hook
