"""Tiny vision-language and encoder-decoder models, and the plain way to run them, with none of our code in it."""

import io
import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from tests.families import tiny_config, tiny_of
from tests.tiny import EOS, tiny_tokenizer

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
_TEXT |= dict(bos_token_id=1, eos_token_id=EOS, pad_token_id=None, initializer_range=0.2)
_TOWER = dict(hidden_size=16, intermediate_size=24, patch_size=4, initializer_range=0.2)
VISION = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3")
KINDS = (*VISION, "t5", "flan_t5")


def _without_video(cls):
    """Video processors need torchvision."""
    return type(cls.__name__, (cls,), {"check_argument_for_proper_class": lambda *_: None})


def _idefics3():
    tokenizer = tiny_tokenizer(_TEMPLATE.replace("IMAGE", "<image>"))
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = hf.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    config = hf.Idefics3Config(
        text_config=dict(_TEXT, model_type="llama", vocab_size=len(tokenizer)),
        vision_config=dict(_TOWER, image_size=16, num_hidden_layers=2, num_attention_heads=2),
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=None,
    )
    return hf.Idefics3ForConditionalGeneration(config), processor


def _qwen_tokenizer():
    tokenizer = tiny_tokenizer(_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"))
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer.add_tokens([f"<|{name}|>" for name in names.values()], special_tokens=True)
    return tokenizer, {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}


def _qwen2_5_vl():
    tokenizer, ids = _qwen_tokenizer()
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 3, 3])
    config = hf.Qwen2_5_VLConfig(
        text_config=dict(_TEXT, vocab_size=len(tokenizer), rope_parameters=rope),
        vision_config=dict(_TOWER, depth=2, num_heads=2, out_hidden_size=32, window_size=16, fullatt_block_indexes=[1]),
        **ids,
    )
    processor = _without_video(hf.Qwen2_5_VLProcessor)(images, tokenizer, None, tokenizer.chat_template)
    return hf.Qwen2_5_VLForConditionalGeneration(config), processor


def _qwen3(kind, **text):
    tokenizer, ids = _qwen_tokenizer()
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    tower = dict(patch_size=4, num_position_embeddings=16, deepstack_visual_indexes=[0] * (kind == "qwen3_vl"))
    config = tiny_config(kind, text_config=dict(vocab_size=len(tokenizer)) | text, vision_config=tower, **ids)
    return tiny_of(config), _without_video(hf.Qwen3VLProcessor)(images, tokenizer, None, tokenizer.chat_template)


def _gemma_tokenizer(marker):
    tokenizer = tiny_tokenizer(_TEMPLATE.replace("IMAGE", marker))
    tokens = dict(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>", audio_token="<sound>")
    tokens |= dict(boa_token="<boa>", eoa_token="<eoa>")
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        extra_special_tokens=tokens,
        chat_template=tokenizer.chat_template,
        **tokenizer.special_tokens_map,
    )


def _gemma3():
    """The tokens of an image see one another in every layer, within a window that is shorter than it."""
    tokenizer = _gemma_tokenizer("<boi>")
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}), tokenizer, tokenizer.chat_template, 9
    )
    text = dict(
        vocab_size=len(tokenizer),
        sliding_window=6,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
    )
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    config = tiny_config(
        "gemma3", text_config=text, vision_config=dict(image_size=24, patch_size=4), mm_tokens_per_image=9, **ids
    )
    return tiny_of(config), processor


def _gemma4():
    """Only in the layers with a window, and each layer has an embedding of its own."""
    tokenizer = _gemma_tokenizer("<soft>")
    images = hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    processor = _without_video(hf.Gemma4Processor)(None, images, tokenizer, None, tokenizer.chat_template)
    text = dict(vocab_size=len(tokenizer), use_bidirectional_attention="vision")
    tower = dict(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2
    )
    tower |= dict(head_dim=16, patch_size=4, position_embedding_size=64, initializer_range=0.2)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    return tiny_of(tiny_config("gemma4", text_config=text, vision_config=tower, **ids)), processor


def _mistral3():
    """A token ends each row of an image."""
    pytest.importorskip("torchvision", reason="Pixtral's processor needs torchvision")
    tokenizer = tiny_tokenizer(_TEMPLATE.replace("IMAGE", "[IMG]"))
    tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    images = hf.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
    processor = hf.PixtralProcessor(images, tokenizer, 4, 2, tokenizer.chat_template)
    parts = dict(text_config=dict(vocab_size=len(tokenizer)), vision_config=dict(patch_size=4, image_size=32))
    return tiny_of(tiny_config("mistral3", **parts, image_token_index=processor.image_token_id)), processor


def _t5(flan):
    """Flan-T5 has gated MLPs and an output layer of its own; T5 shares that layer, and scales what it is given."""
    tokenizer = tiny_tokenizer(None)
    shape = dict(vocab_size=len(tokenizer), d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, dropout_rate=0.1)
    newer = dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False) if flan else {}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**shape, **newer, eos_token_id=EOS, decoder_start_token_id=0))
    if flan:
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    return model, tokenizer


class Plain:
    """A model, saved in `path`, with its processor or tokenizer."""

    def __init__(self, kind, folder, **text):
        torch.manual_seed(0)
        self.path, self.sees = str(folder), kind in VISION
        if self.sees and hf.__version__.startswith("5.17."):
            pytest.importorskip("torchvision", reason="transformers 5.17 needs torchvision for images")
        makers = {"idefics3": _idefics3, "qwen2_5_vl": _qwen2_5_vl, "gemma3": _gemma3, "gemma4": _gemma4}
        makers |= {"mistral3": _mistral3} | {name: partial(_qwen3, name, **text) for name in ("qwen3_vl", "qwen3_5")}
        self.model, self.processor = makers[kind]() if self.sees else _t5(kind == "flan_t5")
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        with torch.no_grad():
            for parameter in self.model.eval().parameters():
                parameter.add_(0.1 * torch.randn_like(parameter) * (parameter.ndim == 1))
        for part in (self.model, self.tokenizer, *([self.processor.image_processor] if self.sees else [])):
            part.save_pretrained(folder)
        if self.sees:
            settings = {key: value for key, value in self.processor.to_dict().items() if isinstance(value, int | str)}
            (folder / "processor_config.json").write_text(json.dumps(settings))

    def inputs(self, text, images=()):
        if not self.sees:
            return self.tokenizer(text, return_tensors="pt")
        parts = [
            part for piece in text.split("<image>") for part in ({"type": "image"}, {"type": "text", "text": piece})
        ]
        chat = [{"role": "user", "content": parts[1:]}]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        opened = [[Image.open(io.BytesIO(image)) for image in images]] if images else None
        return self.processor(text=[text], images=opened, return_tensors="pt")

    def ids(self, text, images=()):
        return self.inputs(text, images)["input_ids"][0].tolist()

    def forward(self, text, images, response, model=None):
        """The log-prob of each token of the response, and the last states before them."""
        model, inputs, response = model or self.model, dict(self.inputs(text, images)), torch.tensor([response])
        if not self.sees:
            output = model(inputs["input_ids"], labels=response, output_hidden_states=True)
            logits, states = output.logits[0], output.decoder_hidden_states[-1][0]
            return logits.log_softmax(-1).gather(1, response.T)[:, 0], states
        # The model would want an image for a placeholder in the response, so only its embedding layer is shown one.
        real = torch.cat([inputs["input_ids"], response], 1)
        shown = torch.cat([inputs["input_ids"], response * (response != model.config.image_token_id)], 1)
        inputs |= {"input_ids": shown, "attention_mask": torch.ones_like(real)}
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (shown == model.config.image_token_id).int()
        if "token_type_ids" in inputs:
            inputs["token_type_ids"] = (shown == model.config.image_token_id).int()
        if model.config.model_type == "gemma4":  # Its forward pass embeds any placeholder as padding, here token 0.
            real = shown * (shown != model.config.image_token_id)
        with model.get_input_embeddings().register_forward_pre_hook(lambda *_: (real,)):
            output = model(**inputs, use_cache=False, output_hidden_states=True)
        logits, states = (x[0, -1 - response.shape[1] : -1] for x in (output.logits, output.hidden_states[-1]))
        return logits.log_softmax(-1).gather(1, response.T)[:, 0], states

    def prompts(self):
        """Two differ only in their image, two begin with the same one, and one has none."""
        if not self.sees:
            return [("Look", ()), ("Loop", ()), ("A longer prompt than the others", ()), ("Look again", ())]
        a, b, c = picture(0, 32, 16), picture(1, 32, 16), picture(2, 20, 40)
        return [("Is <image> it?", (a,)), ("Is <image> it?", (b,)), ("Is <image> or <image>?", (a, c)), ("Say it", ())]


def picture(seed, width=24, height=16, kind="PNG"):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()
