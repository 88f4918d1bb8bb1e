"""Short whole runs. Each step compares the rollout's log-probs with the trainer's."""

import pickle
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoImageProcessor, AutoProcessor

from hybridrl.checkpoint.export import choose_checkpoint, export_model
from hybridrl.config import ConfigError, load_config
from hybridrl.trainer.preflight import check_back_ends
from tests.families import save_family
from tests.runs import Recording, on_pool, overrides, train
from tests.tiny import VOCAB

AGENTS = """
from hybridrl.agent import Workflow, register_workflow

@register_workflow("looks_again")
class LooksAgain(Workflow):
    async def run(self, task):
        reply = await self.policy.chat(task.raw_prompt, max_tokens=3)
        await self.policy.chat([*task.raw_prompt, reply.message, {"role": "user", "content": "Sure?"}], max_tokens=3)
        await self.policy.chat([{"role": "user", "content": "Something else"}], max_tokens=3)
"""
ZOOMS = """
from PIL import Image
from hybridrl.agent import Workflow, function_tool, register_workflow
from hybridrl.agent.replies.reading import ToolCall

@function_tool
def zoom():
    "Look closer."
    return Image.effect_noise((16, 24), 80)

@register_workflow("zooms")
class Zooms(Workflow):
    async def run(self, task):
        reply = await self.policy.chat(task.raw_prompt, max_tokens=2)
        shown = await self.tools.answer([ToolCall("zoom", {})])
        await self.policy.chat([*task.raw_prompt, reply.message, *shown], max_tokens=2)
"""
SENDS_IMAGES = """
import base64, io
import anthropic, openai
from PIL import Image
from hybridrl.agent import Workflow, register_workflow

@register_workflow("sends")
class Sends(Workflow):
    def run(self, task):
        Image.radial_gradient("L").resize((16, 24)).save(file := io.BytesIO(), "PNG")
        data, (url, key, model) = base64.b64encode(file.getvalue()).decode(), self.endpoint
        address, client = f"data:image/png;base64,{data}", openai.OpenAI(base_url=url, api_key=key)

        def asking(image, text="text"):
            return [{"role": "user", "content": [image, {"type": text, "text": "What?"}]}]

        messages = asking({"type": "image_url", "image_url": {"url": address}})
        client.chat.completions.create(model=model, messages=messages, max_tokens=1)
        messages = asking({"type": "input_image", "image_url": address}, "input_text")
        client.responses.create(model=model, input=messages, max_output_tokens=1)
        messages = asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
        anthropic.Anthropic(base_url=url, api_key=key).messages.create(model=model, messages=messages, max_tokens=1)
"""


def data_for(model, folder):
    rows = [{"prompt": text, "images": [{"bytes": data} for data in images]} for text, images in model.prompts()]
    pq.write_table(pa.Table.from_pylist(rows), file := folder / "rows.parquet")
    sizes = "data.train_batch_size=4", "actor.ppo_mini_batch_size=4", "data.max_prompt_length=300"
    return f"data.train_files={file}", *sizes


@torch.no_grad()
def gap(model, batch, column, weights=None):
    """Between a column of the batch and the plain log-probs."""
    gaps = []
    for i, (index, length) in enumerate(zip(batch["index"], batch["response_length"], strict=True)):
        plain, _ = model.forward(*model.prompts()[index], batch["responses"][i, :length].tolist(), weights)
        gaps.append((plain - batch[column][i, :length]).abs().max())
    return max(gaps)


class Checked(Recording):
    """Also keeps the last batch's log-probs under the final weights."""

    def step(self):
        metrics = super().step()
        Recording.seen["final"] = self.actor_rollout.compute_log_prob(Recording.seen).get()["old_log_probs"]
        return metrics


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "qwen3_5", "gemma4", "flan_t5"])
def test_ppo_with_a_reference_and_a_critic_exports_what_it_trained(plain, tmp_path, kind):
    model = plain(kind)
    settings = "algorithm.adv_estimator=gae", "actor.use_kl_loss=true", "critic.ppo_mini_batch_size=4"
    run = train(tmp_path, model.path, *data_for(model, tmp_path), *settings, trainer=Checked)
    assert max(run.series("training/rollout_log_prob_gap")) < 1e-4 and min(run.series("critic/grad_norm")) > 0
    assert gap(model, Recording.seen, "ref_log_prob") < 1e-4 < gap(model, Recording.seen, "final")
    assert gap(model, Recording.seen, "final", type(model.model).from_pretrained(run.model())) < 1e-4
    if model.sees:
        assert AutoImageProcessor.from_pretrained(run.model()).size == model.processor.image_processor.size


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "flan_t5"])
def test_a_checkpoint_is_resumed_and_exported(plain, tmp_path, kind):
    model, folders = plain(kind), [tmp_path / name for name in ("whole", "resumed", "exported")]
    settings = *data_for(model, tmp_path), "trainer.save_freq=1", "actor.checkpoint.save_contents=[model,optimizer]"
    settings += "actor.optim.optimizer=AdamW", "actor.optim.lr=0.01", "actor.freeze_vision_tower=true"
    whole = train(folders[0], model.path, *settings, trainer=Recording)
    first, batch = whole.path / "global_step_1", Recording.seen
    export_model(choose_checkpoint(str(first)), folders[2])
    assert gap(model, batch, "rollout_log_probs", type(model.model).from_pretrained(folders[2])) < 1e-4
    resumed = train(
        folders[1], model.path, *settings, "trainer.resume_mode=resume_path", f"trainer.resume_from_path={first}"
    )
    torch.testing.assert_close(resumed.weights(), whole.weights())


def test_an_agents_samples_have_the_images_that_their_history_shows(plain, tmp_path):
    model = plain("qwen2_5_vl")
    (tmp_path / "agents.py").write_text(AGENTS)
    agent = f"rollout.agent.path={tmp_path}/agents.py", "rollout.agent.default_agent_loop=looks_again"
    sizes = *data_for(model, tmp_path), "data.max_response_length=48", "trainer.total_training_steps=1"
    run = train(tmp_path, model.path, *agent, *sizes, trainer=Recording)
    batch, prompts = Recording.seen, model.prompts()
    wanted = [() if part else prompts[index][1] for index, part in zip(batch["index"], batch["part"], strict=True)]
    assert list(batch["images"]) == wanted and len(batch) == 2 * 4 * 3
    assert run.series("training/rollout_log_prob_gap")[0] < 1e-4


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "flan_t5"])
def test_peft_loads_the_adapter(plain, tmp_path, kind):
    model = plain(kind)
    settings = "model.lora_rank=2", "actor.optim.lr=0.5"
    run = train(tmp_path, model.path, *data_for(model, tmp_path), *settings, trainer=Checked)
    base = type(model.model).from_pretrained(model.path)
    adapted = PeftModel.from_pretrained(base, run.model().parent / "lora_adapter").merge_and_unload()
    assert gap(model, Recording.seen, "final", adapted) < 1e-4 < gap(model, Recording.seen, "final")


def test_on_two_workers_with_a_frozen_tower_and_smaller_images(plain, ray_pool, tmp_path):
    model = plain("idefics3")
    settings = "trainer.launcher=ray", "trainer.n_gpus_per_node=2", "actor.freeze_vision_tower=true"
    smaller = "data.mm_processor_kwargs={do_image_splitting:false,max_image_size:{longest_edge:8}}"
    trainer = on_pool(ray_pool(2), Recording)
    run = train(tmp_path, model.path, *data_for(model, tmp_path), *settings, smaller, trainer=trainer)
    moved = {name for name, change in run.change(model.path).items() if change.any()}
    assert moved == {name for name in run.weights() if "text_model" in name or "lm_head" in name}
    batch, saved = Recording.seen, AutoProcessor.from_pretrained(run.model())
    assert (saved.image_seq_len, saved.image_processor.do_image_splitting) == (1, False)
    image = model.prompts()[1][1][0]
    assert list(batch["images"]).count((image,)) == 3 and image not in pickle.dumps(batch.only(["images"]))


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        ("t5", "rollout.name=sglang", "encoder-decoder model, which needs .*rollout.name=native"),
        ("qwen2_5_vl", "actor.strategy=megatron", "cannot run this model: it is a qwen2_5_vl model"),
        ("t5", "actor.strategy=megatron", "cannot run this model: it is a t5 model"),
        ("t5", "rollout.agent.default_agent_loop=tool_agent", "writes one turn"),
    ],
)
def test_what_cannot_run_them_says_so(plain, tmp_path, kind, setting, message):
    config = load_config(overrides(tmp_path, plain(kind).path, [setting]))
    with pytest.raises(ConfigError, match=message):
        check_back_ends(config, 1, installed=False)


def test_a_reference_of_text_serves_only_while_the_prompts_have_no_images(plain, tmp_path):
    model = plain("qwen3_5")
    text = transformers.AutoModelForCausalLM.from_pretrained(model.path)
    for part in (text, model.tokenizer):
        part.save_pretrained(tmp_path / "text")
    settings = "actor.use_kl_loss=true", f"ref.model.path={tmp_path}/text", "trainer.total_training_steps=1"
    with pytest.raises(ConfigError, match="must be of the kind qwen3_5 too"):
        train(tmp_path / "images", model.path, *data_for(model, tmp_path), *settings)
    assert abs(train(tmp_path / "plain", model.path, *settings).series("actor/kl_loss")[0]) < 1e-6


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4", "mistral3"])
def test_on_text_a_tower_needs_no_processor_and_is_exported_as_it_came(tmp_path, kind):
    model = save_family(source := tmp_path / "model", kind)
    tensors = load_file(source / "model.safetensors") | {"mtp.fc.weight": torch.randn(3, 3)}
    save_file(tensors, source / "model.safetensors")
    settings = "actor.optim.optimizer=AdamW", "actor.optim.weight_decay=0.1", "actor.optim.lr=0.01"
    run = train(tmp_path / "run", source, *settings, "actor.checkpoint.save_contents=[model,optimizer]")
    export_model(choose_checkpoint(str(run.path)), exported := tmp_path / "exported")
    saved = load_file(exported / "model.safetensors")
    kept = {name for name in tensors if torch.equal(saved[name], tensors[name])}
    assert saved.keys() == tensors.keys() and "mtp.fc.weight" in kept
    assert kept >= {name for name in tensors if re.search("vis|projector", name)} and len(kept) < len(tensors)
    assert transformers.AutoConfig.from_pretrained(exported).architectures == [type(model).__name__]
    assert len(run.series("perf/mfu/actor")) == 2


def test_an_image_reaches_the_model_alike_through_each_api(plain, tmp_path):
    model = plain("qwen3_vl")
    (tmp_path / "agents.py").write_text(SENDS_IMAGES)
    agent = f"rollout.agent.path={tmp_path}/agents.py", "rollout.agent.default_agent_loop=sends"
    sizes = *data_for(model, tmp_path), "rollout.n=2", "trainer.total_training_steps=1"
    run = train(tmp_path, model.path, *agent, *sizes, trainer=Recording)
    batch = Recording.seen
    assert batch["part"].tolist() == [0, 1, 2] * 8 and run.series("training/rollout_log_prob_gap")[0] < 1e-3
    [images], [prompt] = set(batch["images"]), set(map(tuple, batch["prompts"].tolist()))
    assert list(prompt[-batch["prompt_length"][0] :]) == model.inputs("<image>What?", images)["input_ids"][0].tolist()


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "idefics3"])
def test_a_tool_shows_the_model_an_image(plain, tmp_path, kind):
    model = plain(kind)
    (tmp_path / "agents.py").write_text(ZOOMS)
    agent = f"rollout.agent.path={tmp_path}/agents.py", "rollout.agent.default_agent_loop=zooms"
    tools = f"rollout.multi_turn.function_tool_path={tmp_path}/agents.py"
    sizes = *data_for(model, tmp_path), "data.max_response_length=300", "trainer.total_training_steps=1"
    train(tmp_path, model.path, *agent, tools, *sizes, trainer=Recording)
    batch, checked = Recording.seen, 0
    for i, index in enumerate(batch["index"]):
        *own, shown = batch["images"][i]
        assert tuple(own) == model.prompts()[index][1] and batch["messages"][i][-2]["content"].startswith("<image>")
        real = batch["attention_mask"][i].bool()
        ids, scored = (
            torch.cat([batch["prompts"][i], batch["responses"][i]])[real][None],
            batch["response_mask"][i].bool(),
        )
        if (batch["responses"][i][scored] >= VOCAB).any():  # transformers would want an image or a video for it.
            continue
        inputs = dict(model.inputs("<image>" * (len(own) + 1), [*own, shown])) | {
            "input_ids": ids,
            "attention_mask": None,
        }
        inputs |= {name: (ids == model.model.config.image_token_id).int() for name in inputs if "token_type" in name}
        logits = model.model(**inputs).logits[0, :-1, : len(model.tokenizer)].detach()
        log_probs = logits.log_softmax(-1).gather(1, ids[:, 1:].T)[-(length := batch["response_length"][i]) :, 0]
        torch.testing.assert_close(batch["rollout_log_probs"][i][scored], log_probs[scored[:length]], atol=1e-4, rtol=0)
        checked += 1
    assert checked > 2
