"""Sentences about people, each with the JSON record that is made of it. It writes the data into a folder."""

import json
import random
import sys
from pathlib import Path

NAMES = "Anna Ben Carla David Elena Frank Grace Hugo Iris Jonas Kate Leo Maria Noah Olga Paul Rosa Sam Tina Victor"
CITIES = "Lisbon Oslo Cairo Lima Tokyo Dublin Boston Madrid Vienna Sydney Paris Berlin Rome Seoul Delhi Toronto"
FORMS = ("{name} lives in {city}.", "{city} is home to {name}.", "Last year {name} moved to {city}.")


def main(folder: Path) -> None:
    names, cities = NAMES.split(), CITIES.split()
    folder.mkdir(parents=True, exist_ok=True)
    # No name and no city of the validation is trained on.
    for split, own_names, own_cities in (("val", names[:5], cities[:4]), ("train", names[5:], cities[4:])):
        rows = [
            {
                "messages": [
                    {"role": "user", "content": "Make a record: " + form.format(name=name, city=city)},
                    {"role": "assistant", "content": json.dumps({"name": name, "city": city})},
                ]
            }
            for name in own_names
            for city in own_cities
            for form in FORMS
        ]
        random.Random(0).shuffle(rows)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
