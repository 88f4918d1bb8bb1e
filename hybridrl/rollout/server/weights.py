"""A model as a server takes it: the files' names for its tensors, and perhaps in FP8."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

from hybridrl.config.model import ModelConfig
from hybridrl.config.rollout import RolloutConfig
from hybridrl.engine.export import checkpoint_names
from hybridrl.engine.hf_model import distinct_weights, empty_model, load_model_config
from hybridrl.transport.buckets import Weights
from hybridrl.transport.files import write_files

_BLOCK = 128
# The projections of attention and of the MLPs. Routers, embeddings and the output layer keep their precision.
_QUANTIZED = re.compile(r".*\blayers\.\d+\..*(_proj|_proj_with_mqa|\.w[123])\.weight")


class ServedModel:
    def __init__(self, model: ModelConfig, rollout: RolloutConfig, dtype: torch.dtype) -> None:
        self._config, self._rollout, self._dtype = load_model_config(model), rollout, dtype
        self._unquantized: list[str] = []  # An engine expects FP8 for every matrix that is not listed.
        if rollout.quantization:
            shapes = checkpoint_names(self._config, distinct_weights(empty_model(model, dtype, torch.device("meta"))))
            names = [name for name, tensor in shapes if tensor.ndim == 2 and not _QUANTIZED.fullmatch(name)]
            self._unquantized = [name.removesuffix(".weight") for name in names]

    def write_config(self, folder: Path) -> None:
        config = copy.deepcopy(self._config)
        config.dtype = self._dtype
        if self._rollout.quantization:
            config.quantization_config = {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [_BLOCK, _BLOCK],
                "modules_to_not_convert": self._unquantized,
            }
        config.save_pretrained(folder)

    def convert(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in checkpoint_names(self._config, weights):
            if self._rollout.quantization and tensor.ndim == 2 and _QUANTIZED.fullmatch(name):
                yield from zip((name, f"{name}_scale_inv"), quantize_blocks(tensor), strict=True)
            else:
                yield name, tensor
            del tensor

    def write(self, converted: Weights, folder: Path) -> None:
        """A whole checkpoint, which a server can load even without our receiver."""
        write_files(converted, folder, self._rollout.sync.bucket_bytes)
        self.write_config(folder)


def quantize_blocks(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values, and for each block of 128 x 128 the factor that restores them."""
    (rows, columns), top = weight.shape, torch.finfo(torch.float8_e4m3fn).max
    padded = F.pad(weight.float(), (0, -columns % _BLOCK, 0, -rows % _BLOCK))
    blocks = padded.view(padded.shape[0] // _BLOCK, _BLOCK, -1, _BLOCK)
    scales = blocks.abs().amax((1, 3)).clamp(min=1e-12) / top
    values = (blocks / scales[:, None, :, None]).clamp_(-top, top).to(torch.float8_e4m3fn)
    return values.view(padded.shape)[:rows, :columns].contiguous(), scales
