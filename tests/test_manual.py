"""What can be checked of the manual without running it. `scripts/test.sh manual` runs it."""

import re

import pytest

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
    listed = set(re.findall(r"\(docs/(\w+)\.md", (ROOT / "README.md").read_text()))
    assert {page.stem for page in ROOT.glob("docs/*.md")} - listed == {"index"}
