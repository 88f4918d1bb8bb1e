"""Models with real architectures and random weights, and batches of random tokens."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hybridrl.protocol import DataProto

VOCAB = 512
# Wide enough for the kernels that real models take, with weights so large that a wrong key shows in the log-probs.
_SHAPE = dict(vocab_size=VOCAB, hidden_size=256, intermediate_size=512, num_hidden_layers=2, initializer_range=0.05)
_SHAPE |= dict(num_attention_heads=4, num_key_value_heads=2)
# Every token takes every expert, or rounding would change the choice and hide all else.
_EXPERTS = dict(moe_intermediate_size=128, num_experts_per_tok=4)
_HYBRID = dict(layer_types=["linear_attention", "full_attention"])
MEGATRON_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": dict(tie_word_embeddings=True),
    "qwen2": dict(use_sliding_window=True, sliding_window=24, layer_types=["sliding_attention", "full_attention"]),
    "qwen3": dict(head_dim=128),
    "qwen3_moe": dict(_EXPERTS, num_experts=4, norm_topk_prob=True),
    "deepseek_v3": dict(_EXPERTS, n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1)
    | dict(num_key_value_heads=4, q_lora_rank=64, kv_lora_rank=64),
    "gemma2": dict(head_dim=64, sliding_window=40),
    "qwen3_5_text": dict(_HYBRID, head_dim=64, linear_num_key_heads=2, linear_num_value_heads=4),
    "granitemoehybrid": dict(_HYBRID, num_local_experts=0, shared_intermediate_size=512, mamba_n_heads=8)
    | dict(mamba_d_state=64, mamba_chunk_size=64),
    "gpt_oss": dict(head_dim=64, sliding_window=24, intermediate_size=128, num_local_experts=4, num_experts_per_tok=4),
}


def make_model(family: str, folder: Path | None = None, seed: int = 0, **shape: Any) -> Any:
    """On the default device, and saved in `folder` if one is given."""
    torch.manual_seed(seed)
    special = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(family, **_SHAPE | FAMILIES[family] | special | shape)
    model = AutoModelForCausalLM.from_config(config, dtype=config.dtype, attn_implementation="eager").eval()
    if folder:
        model.should_save_on_this_rank = bool  # Or transformers would leave the saving to rank 0.
        transformers.logging.disable_progress_bar()
        model.save_pretrained(folder)
    return model


def make_tokenizer(size: int = VOCAB) -> Any:
    """Its words are the numbers below `size`. The first ends a turn, and the second begins a reply."""
    words = Tokenizer(models.WordLevel({"<end>": 0, "=": 1} | {str(i): i for i in range(2, size)}, unk_token="="))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} {{ '=' if m.role == 'user' else '<end>' }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>", chat_template=template)


def make_batch(prompts: int, samples: int, prompt: int, response: int, shared: int = 0) -> DataProto:
    """All prompts begin with the same `shared` tokens. `advantages` weigh each row."""
    torch.manual_seed(0)
    rows, asked = prompts * samples, torch.randint(VOCAB, (prompts, prompt))
    asked[:, :shared] = asked[0, :shared].clone()
    tensors = {
        "prompts": asked.repeat_interleave(samples, 0),
        "responses": torch.randint(VOCAB, (rows, response)),
        "attention_mask": torch.ones(rows, prompt + response, dtype=torch.int64),
        "response_mask": torch.ones(rows, response, dtype=torch.int64),
        "advantages": torch.randn(rows, 1).repeat(1, response),
    }
    return DataProto.from_dict(tensors, meta_info={"global_batch_info": {"batch_num_tokens": rows * response}})
