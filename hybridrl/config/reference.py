"""The list of keys, written from their declarations."""

import itertools
import json

from hybridrl.config.fields import keys_of, values_of
from hybridrl.config.schema import Config


def describe_keys(schema: type[Config]) -> str:
    defaults = values_of(schema()) | schema.defaults
    lines = []
    keys = sorted(keys_of(schema).items(), key=lambda item: item[0].rpartition(".")[0])
    for _, entries in itertools.groupby(keys, key=lambda item: item[0].rpartition(".")[0]):
        for name, key in entries:
            choices = key.option.allowed()
            listed = f" One of: {', '.join(choices)}." if choices else ""
            lines.append(f"{name}={json.dumps(defaults[name])}\n    {key.option.doc}{listed}")
        lines.append("")
    return "\n".join(lines).rstrip()
