"""Pictures of two coloured circles, of which the smaller one's colour must be named, in one word.

As a script it writes the data into a folder, as verl stores images. As a module it is the reward function.
"""

import io
import random
import sys
from pathlib import Path
from typing import Any

QUESTION = "What color is the small circle?"
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 60, 220),
    "yellow": (245, 220, 20),
    "purple": (140, 40, 170),
    "black": (10, 10, 10),
}


def compute_score(solution_str: str, ground_truth: str) -> float:
    return float(solution_str.strip().rstrip(".").lower() == ground_truth)


def picture(small: str, large: str, draw: random.Random) -> bytes:
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (128, 128), "white")
    for colour, left, size in ((large, draw.randint(2, 8), draw.randint(68, 76)), (small, 88, draw.randint(30, 38))):
        top = draw.randint(4, 124 - size)
        ImageDraw.Draw(image).ellipse((left, top, left + size, top + size), COLOURS[colour])
    image.rotate(90 * draw.randrange(4)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def row(number: int, draw: random.Random) -> dict[str, Any]:
    small = list(COLOURS)[number % len(COLOURS)]  # In turn, so that a constant reply scores a sixth.
    large = draw.choice([colour for colour in COLOURS if colour != small])
    return {
        "prompt": [{"role": "user", "content": f"<image>{QUESTION}"}],
        "images": [{"bytes": picture(small, large, draw)}],
        "data_source": "circles",
        "reward_model": {"ground_truth": small},
    }


def main(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    draw = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in {"val": 60, "train": 600}.items():
        pq.write_table(pa.Table.from_pylist([row(n, draw) for n in range(count)]), folder / f"{split}.parquet")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
