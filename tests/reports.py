"""Made-up run folders, to report on."""

import json

import yaml

HOSTILE = "</script><script>window.hit=1</script><img src=x onerror='window.hit=1'>\"'><!-- {{7*7}} ]]> &lt; \u202e\x00"


def write_run(folder, steps=40, config=None, groups=(), **curves):
    """A curve is a function of the share of the run that is done, named as its metric with `__` for `/`."""
    curves = {
        "critic__score__mean": lambda t: t,
        "actor__sampled_entropy": lambda t: 1 - t / 2,
        "response_length__clip_ratio": lambda t: 0.05,
        "critic__score__no_spread_ratio": lambda t: 0.2,
        "training__rollout_log_prob_gap": lambda t: 1e-6 + 1e-5 * t,
        "timing_s__step": lambda t: 10,
        "timing_s__gen": lambda t: 6,
        "timing_s__update_actor": lambda t: 3,
    } | curves
    folder.mkdir(parents=True)
    records = [
        {"step": step} | {name.replace("__", "/"): curve(step / steps) for name, curve in curves.items()}
        for step in range(1, steps + 1)
    ]
    for name, rows in {"metrics.jsonl": records, "groups.jsonl": groups}.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {"trainer": {"seed": 1}}))
    return folder


def group(step, text, scores=(1.0, 0.0)):
    mean = sum(scores) / len(scores)
    responses = [
        {"sample": i, "part": 0, "score": score, "parts": {text: text}, "advantage": score - mean, "truncated": i > 0}
        | {"length": 3, "trained": 2}
        | {"spans": [{"advantage": score - mean, "tokens": [text, "!"]}, {"advantage": None, "tokens": ["tool"]}]}
        for i, score in enumerate(scores)
    ]
    fields = dict.fromkeys(("uid", "source", "prompt", "truth"), text)
    return {"format_version": 1, "step": step, **fields, "size": len(scores), "responses": responses}


def write_hostile_run(folder):
    groups = [group(1, "plain"), group(40, HOSTILE), group(40, "flat", (1.0, 1.0))]
    metrics = {f"val-core/{HOSTILE}/reward/mean@1": lambda t: t, f"timing_s/{HOSTILE}": lambda t: 1}
    config = {HOSTILE: HOSTILE, "trainer": {"seed": 2}, "judge": {"api_key": "sk-0123456789abcdef"}}
    return write_run(folder / "<img src=x onerror=hit=1>\"'", config=config, groups=groups, **metrics)
