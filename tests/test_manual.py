"""What can be checked of the manual without running it. `scripts/test.sh manual` runs it."""

import re

import pytest

from hybridrl.config import Config
from hybridrl.config.fields import keys_of
from hybridrl.trainer import run
from tests.manual import ROOT, RULES, all_blocks, blocks_of


def test_every_block_is_run_or_has_a_reason_not_to_be():
    assert sum(block.script() is not None for block in all_blocks()) > 50


def test_a_block_of_an_unknown_kind_is_refused():
    (block,) = blocks_of("docs/new.md", "Text\n\n  ```toml\n  a = 1\n  ```\n")
    with pytest.raises(LookupError, match=r"docs/new\.md:3"):
        block.script()


def test_no_rule_has_outlived_its_block():
    blocks = list(all_blocks())
    commands = "\n".join(command for block in blocks for command, _ in block.commands())
    assert not [rule for rule in RULES["block"] if not any(block.rule is rule for block in blocks)]
    assert not [part for part in RULES["commands"] if part not in commands]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+)\.md", (ROOT / "README.md").read_text()))
    assert {page.stem for page in ROOT.glob("docs/*.md")} - listed == {"index"}


def test_keys_are_written_in_full():
    """So that they can be pasted. The pages left out show other spellings on purpose."""
    keys = keys_of(Config)
    sections = {key.partition(".")[0] for key in keys} | {"reward_model", "custom_reward_function"}
    endings = {key.split(".", cut)[-1] for key in keys for cut in range(1, key.count("."))}
    pages = [page for page in ROOT.glob("docs/*.md") if page.stem not in ("keys", "api", "supervised", "generation")]
    spans = [(page.name, name) for page in pages for name in re.findall(r"`\+?([\w.]+)[`=]", page.read_text())]
    assert len(spans) > 1000
    assert not [(page, name) for page, name in spans if name in endings and name.partition(".")[0] not in sections]


@pytest.mark.parametrize("page", ["batches", "gsm8k"])
def test_a_tutorial_shows_what_its_dry_run_prints(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    blocks = list(blocks_of(page, (ROOT / f"docs/{page}.md").read_text()))
    (config := tmp_path / "config.yaml").write_text("".join(block.text for block in blocks if block.language == "yaml"))
    command = next(block.text for block in blocks if "dry_run" in block.text).replace("gsm8k.yaml", str(config))
    run(argv=[*command.replace("\\", "").split()[2:], "actor_rollout_ref.model.path=examples/large/qwen2.5-7b"])
    assert next(block.text for block in blocks if block.language == "text") in capsys.readouterr().out
