"""Lists of three words, whose second is the chosen reply and another the rejected. It writes the data into a folder."""

import itertools
import json
import random
import sys
from pathlib import Path

WORDS = {
    "train": "apple river stone cloud horse table green music paper tiger candle window garden bread ocean pencil",
    "val": "chair forest silver train lemon bridge winter glass",  # None of them is trained on.
}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 1024), ("val", 96)):
        lists = random.Random(0).sample(list(itertools.permutations(WORDS[split].split(), 3)), count)
        rows = [
            {
                "prompt": [{"role": "user", "content": f"Repeat the second word: {', '.join(words)}"}],
                "chosen": [{"role": "assistant", "content": words[1]}],
                "rejected": [{"role": "assistant", "content": words[number % 2 * 2]}],
            }
            for number, words in enumerate(lists)
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
