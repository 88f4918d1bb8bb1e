"""Images in data files."""

import base64
import io
import json
import shutil
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from hybridrl.config.sections.data import DataConfig
from hybridrl.config.sections.examples import SFTDataConfig
from hybridrl.data import DataError, PromptDataset, images, load_tokenizer
from hybridrl.data.supervised.examples import parse_example
from hybridrl.data.supervised.tokens import Encoder
from hybridrl.errors import ConfigError
from tests.models.kinds import VISION, Plain, picture
from tests.models.passes import processor_for

PNG = picture(0)
ENCODED = base64.b64encode(PNG).decode()


def load(model, file, rows, **settings):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    else:
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = DataConfig(**settings)
    processor = processor_for(model.path, **config.mm_processor_kwargs)
    return PromptDataset([str(file)], load_tokenizer(model.path), config, split="train", seed=0, processor=processor)


def with_part(**part):
    return {"prompt": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]}


@pytest.mark.parametrize("kind", VISION)
def test_tokens_are_those_of_the_processor_at_any_size(plain, tmp_path, kind):
    model, sizes = plain(kind), [(8, 8), (16, 16), (17, 33), (33, 17), (100, 12), (12, 100), (64, 31), (90, 90)]
    prompts = [("A <image> b <image>", (picture(0, *size), PNG)) for size in sizes] + [("No image", ())]
    rows = [{"prompt": text, "images": [{"bytes": data, "path": None} for data in own]} for text, own in prompts]
    tasks = list(load(model, tmp_path / "rows.parquet", rows))
    assert [(task.prompt_ids, task.images) for task in tasks] == [(model.ids(*p), p[1]) for p in prompts]
    processor = processor_for(model.path)
    assert all(sum(map(processor.count, t.images)) == t.prompt_ids.count(processor.token_id) for t in tasks)


def test_every_way_to_store_an_image_gives_the_same_task(plain, tmp_path):
    model = plain("qwen2_5_vl")
    (path := tmp_path / "a.png").write_bytes(PNG)
    entries = ["a.png", str(path), f"file://{path}", {"path": "a.png"}, {"image": "a.png"}, {"bytes": ENCODED}]
    rows = [{"prompt": "<image>What?", "pictures": [entry]} for entry in entries]
    rows += [
        {"prompt": "<image>What?", "pictures": {"bytes": ENCODED, "path": "gone.png"}},
        with_part(type="image") | {"pictures": ["a.png"]},
        with_part(type="image", image="a.png"),
        with_part(type="image_url", image_url={"url": f"data:image/png;base64,{ENCODED}"}),
    ]
    tasks = list(load(model, tmp_path / "rows.jsonl", rows, image_key="pictures"))
    assert len(tasks) == len(rows)
    for task in tasks:
        assert (task.prompt_ids, task.images) == (model.ids("<image>What?", [PNG]), (PNG,))
        assert task.raw_prompt == [{"role": "user", "content": "<image>What?"}] and ENCODED not in repr(task.row)


def test_a_turned_photograph_is_seen_upright(plain, tmp_path):
    model, exif = plain("idefics3"), Image.Exif()
    exif[0x0112] = 6
    Image.open(io.BytesIO(picture(0, 32, 16))).save(tmp_path / "a.jpg", exif=exif)
    [task] = load(model, tmp_path / "rows.jsonl", [{"prompt": "<image>", "images": ["a.jpg"]}])
    assert task.prompt_ids == model.ids("<image>", [picture(0, 16, 32)]) != model.ids("<image>", [picture(0, 32, 16)])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["http://localhost/a.png"]}, "'images': image 1 .* nothing is fetched"),
        (with_part(type="image", url="https://localhost/a.png"), "'prompt': image 1 .* nothing is fetched"),
        ({"images": ["gone.png"]}, "'images': .*there is no file .*gone.png"),
        ({"images": ["."]}, "there is no file"),
        ({"images": ["rows.jsonl"]}, "not a PNG"),
        ({"images": ["a.eps"]}, "not a PNG"),
        ({"images": ["cut.png"]}, "truncated"),
        ({"images": ["wide.png"]}, "may have 2,000 pixels"),
        ({"images": ["heavy.png"]}, "may have 20,000 bytes"),
        ({"images": [7]}, "expected a path"),
        ({"images": [{"path": "a.png", "max_pixels": 9}]}, "mm_processor_kwargs"),
        ({"images": ["a.png", "a.png"]}, "'images': it has 2 images, and the prompt has 1"),
        ({"image": ["a.png"]}, "it has 0 images.*data.image_key"),
        ({"prompt": "<image>" * 65, "images": ["a.png"] * 65}, "may have 64 images"),
        ({"prompt": "<image><|image_pad|>", "images": ["a.png"]}, "'prompt': .*1 images.* 2 times"),
        ({"videos": ["a.mp4"]}, "'videos': only text and images"),
    ],
)
def test_a_bad_row_is_named(plain, tmp_path, monkeypatch, row, message):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 2000)
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 20_000)
    files = {"a.png": PNG, "cut.png": PNG[:400], "wide.png": picture(0, 60, 40), "heavy.png": PNG + bytes(20_000)}
    for name, data in (files | {"a.eps": picture(0, kind="EPS")}).items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=rf"rows.jsonl, row 2, column .*{message}"):
        load(plain("qwen2_5_vl"), tmp_path / "rows.jsonl", [{"prompt": "Fine"}, {"prompt": "<image>"} | row])


def test_the_length_limit_counts_image_tokens_and_cuts_no_image(plain, tmp_path):
    model, file = plain("qwen2_5_vl"), tmp_path / "rows.parquet"
    rows = [{"prompt": "<image>What?", "images": [{"bytes": picture(0, side, side)}]} for side in (8, 32)]
    length = len(model.ids("<image>What?", [picture(0, 32, 32)]))
    kept = [
        len(load(model, file, rows, max_prompt_length=n, filter_overlong_prompts=True)) for n in (length, length - 1)
    ]
    assert kept == [2, 1]
    assert len(load(model, file, rows, max_prompt_length=length - 2, truncation="left")[1].prompt_ids) == length - 2
    with pytest.raises(DataError, match=r"row 2.*would cut an image"):
        load(model, file, rows, max_prompt_length=length - 12, truncation="left")
    smaller = load(model, file, rows, mm_processor_kwargs={"max_pixels": 64})
    assert smaller[0].prompt_ids == smaller[1].prompt_ids


def test_images_are_not_kept_in_memory(plain, tmp_path):
    model, rows = plain("qwen2_5_vl"), [{"prompt": "<image>", "images": [{"bytes": PNG + bytes(2**19)}]}] * 40
    load(model, tmp_path / "rows.parquet", rows[:1])
    tracemalloc.start()
    dataset = load(model, tmp_path / "rows.parquet", rows)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2**22 and dataset[39].images == (rows[0]["images"][0]["bytes"],)


def test_a_file_that_changes_during_the_run_is_noticed(plain, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    dataset = load(plain("idefics3"), tmp_path / "rows.jsonl", [{"prompt": "<image>", "images": ["a.png"]}])
    (tmp_path / "a.png").write_bytes(picture(1))
    with pytest.raises(DataError, match=r"row 1: .*a.png has changed"):
        dataset[0]


def test_the_processors_chat_template_is_preferred(plain, tmp_path):
    shutil.copytree(plain("qwen2_5_vl").path, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "with images"}))
    assert load_tokenizer(str(tmp_path)).chat_template == "with images"
    assert load_tokenizer(str(tmp_path), chat_template="own").chat_template == "own"


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("qwen2_5_vl", {"max_pixel": 9}, "Did you mean max_pixels"),
        ("idefics3", {"max_image_size": {"longest_edge": 20}}, "multiple of 8"),
        ("idefics3", {"size": "large"}, "does not suit"),
        ("t5", {"max_pixels": 9}, "takes no images"),
    ],
)
def test_bad_processor_settings_are_refused(plain, kind, options, message):
    with pytest.raises(ConfigError, match=f"data.mm_processor_kwargs.*{message}"):
        processor_for(plain(kind).path, **options)


@pytest.fixture
def gemma3(tmp_path):
    """Like the real one, its tokenizer has a token for each run of line breaks."""
    model = Plain("gemma3", tmp_path / "model")
    model.tokenizer.add_tokens(["\n" * count for count in range(2, 6)])
    model.tokenizer.save_pretrained(model.path)
    return model


def test_a_server_gets_one_marker_for_each_of_two_images_side_by_side(gemma3):
    shown = PNG, picture(1)
    ids = processor_for(gemma3.path).collapsed(gemma3.ids("<image><image>Which?", shown), shown)
    assert "user\n<boi><boi>Which?" in gemma3.tokenizer.decode(ids)


@pytest.mark.parametrize("kind", ["gemma4", "qwen3_5"])
def test_a_server_that_only_repeats_a_placeholder_makes_the_prompt_again(plain, kind):
    processor, ids = processor_for(plain(kind).path), plain(kind).ids("<image><image>Which?", (PNG, PNG))
    sent = processor.collapsed(ids, (PNG, PNG), keep_frames=True)
    assert [x for x in sent for _ in range(processor.count(PNG) if x == processor.token_id else 1)] == ids


def supervised(model, **row):
    config, processor = SFTDataConfig(), processor_for(model.path)
    example = parse_example(row | {"response": "So."}, "rows.jsonl, line 1", config, "data", takes_images=True)
    return Encoder(load_tokenizer(model.path), config, processor, seq2seq=False)(example)[0].ids.tolist()


def test_a_supervised_example_has_the_processors_line_breaks(gemma3):
    expected = gemma3.ids(prompt := "<image><image>\nWhich?", (PNG, PNG))
    assert supervised(gemma3, prompt=prompt, images=[PNG, PNG])[: len(expected)] == expected


def test_in_a_file_without_images_the_placeholder_is_text(plain, tmp_path):
    model, prompt = plain("qwen3_5"), "What does <image> do in a.png"
    [task] = load(model, tmp_path / "rows.jsonl", [{"prompt": prompt}])
    assert prompt in model.tokenizer.decode(task.prompt_ids) and not task.images
    assert prompt in model.tokenizer.decode(supervised(model, prompt=prompt))
    for other in ({"img": None}, {"scan": ["a/b.PNG"]}, {"images": []}):
        with pytest.raises(DataError, match=r"data\.image_key names the column"):
            load(model, tmp_path / "other.jsonl", [{"prompt": prompt} | other])


def test_the_trainer_and_a_server_see_transparency_as_white():
    Image.new("RGBA", (4, 4)).save(file := io.BytesIO(), "PNG")
    sent = base64.b64decode(images.data_url(file.getvalue()).partition(",")[2])
    for image in (images.decode_image(file.getvalue()), Image.open(io.BytesIO(sent))):
        assert image.getcolors() == [(16, (255, 255, 255))]


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_turned_image_has_the_size_that_it_is_decoded_to(kind):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (8, 4)).save(file := io.BytesIO(), kind, exif=exif)
    assert images.upright_size(file.getvalue()) == images.decode_image(file.getvalue()).size == (4, 8)
