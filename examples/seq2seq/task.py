"""Lists of four words, of which the second must be repeated, and nothing else.

As a script it writes the data into a folder. As a module it is the reward function.
"""

import itertools
import json
import random
import sys
from pathlib import Path

WORDS = "apple river stone cloud horse table green music paper tiger candle window garden bread ocean pencil"


def compute_score(solution_str: str, ground_truth: str) -> float:
    return float(solution_str.strip() == ground_truth)


def main(folder: Path) -> None:
    lists = random.Random(0).sample(list(itertools.permutations(WORDS.split(), 4)), 2128)
    folder.mkdir(parents=True, exist_ok=True)
    for split, part in {"val": lists[:128], "train": lists[128:]}.items():
        rows = [
            {
                "prompt": f"Words: {', '.join(words)}. What is the second word?",
                "data_source": "words",
                "reward_model": {"ground_truth": words[1]},
            }
            for words in part
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
