"""What a run keeps of episodes whose tokens lie in Ray's store."""

import json

import pytest

from tests.runs import Recording, on_pool


@pytest.mark.slow
def test_a_tools_words_are_dumped_and_shown_as_not_trained_on(agents, ray_pool):
    settings = *agents.with_functions(), "trainer.launcher=ray", f"trainer.rollout_data_dir={agents.folder}"
    agents.train(*settings, trainer=on_pool(ray_pool(1), Recording))
    batch, decode = agents.batch, agents.tokenizer.decode
    dumped, groups = (
        [json.loads(line) for line in file.read_bytes().splitlines()]
        for file in (agents.folder / "1.jsonl", agents.run.path / "groups.jsonl")
    )
    kept = {(group["uid"], x["sample"]): x["spans"] for group in groups for x in group["responses"]}
    assert len(dumped) == len(kept) == 9
    for row, line in enumerate(dumped):
        stretches = agents.stretches(row)
        assert line["output"] == decode(batch["responses"][row], skip_special_tokens=True) and len(stretches) == 3
        assert line["trained_tokens"] == sum(len(tokens) for trained, tokens in stretches if trained)
        shown = [(span["advantage"] is not None, "".join(span["tokens"])) for span in kept[line["uid"], line["sample"]]]
        assert shown == [(trained, decode(tokens)) for trained, tokens in stretches]
