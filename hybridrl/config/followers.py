"""Keys whose default is another key's value, as the critic's model is the actor's."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from hybridrl.config.fields import assign, flatten, keys_of, value_at, values_of
from hybridrl.config.plan import tell_models_their_length
from hybridrl.config.schema import Config

_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def followers(values: Mapping[str, Any], schema: type[Config]) -> dict[str, str]:
    """Those of `values` that only refer to other keys."""
    keys = keys_of(schema).keys()
    texts = {name: text for name, text in values.items() if name in keys and isinstance(text, str)}
    return {
        name: text
        for name, text in texts.items()
        if 0 < text.count("${") == len(found := _REFERENCE.findall(text)) and keys >= set(found) and "\\" not in text
    }


def _followed(template: str, tree: Any) -> Any:
    if whole := _REFERENCE.fullmatch(template):
        return value_at(tree, whole[1])
    return _REFERENCE.sub(lambda match: str(value_at(tree, match[1])), template)


def settings_of(tree: Mapping[str, Any], schema: type[Config], defaults: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A file's settings. A run's saved config spells out every follower; those are left out, to follow again."""
    settings, keys = list(flatten(tree)), keys_of(schema).keys()
    if len(keys & dict(settings).keys()) < 0.9 * len(keys):
        return settings
    following = []
    for name, template in followers(defaults, schema).items():
        try:
            following += [f"{name}."] if value_at(tree, name) == _followed(template, tree) else []
        except (KeyError, TypeError):
            continue
    return [(name, value) for name, value in settings if not f"{name}.".startswith(tuple(following))]


def apply_assignments(config: Config) -> None:
    """Give what a program has assigned since `load_config` the effects and the checks of an override."""
    if not config.loaded or values_of(config) == config.loaded:
        return
    for name, value in values_of(config).items():
        if value != config.loaded[name]:
            assign(config, name, value)
            config.following.pop(name, None)
    for _ in range(2):  # A follower may be followed.
        for name, template in config.following.items():
            assign(config, name, copy.deepcopy(_followed(template, config)))
    config.check()
    tell_models_their_length(config)
    config.notices[:] = dict.fromkeys(config.notices)
    config.loaded = copy.deepcopy(values_of(config))
