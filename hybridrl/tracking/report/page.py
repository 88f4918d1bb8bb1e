"""The page. Text from a run reaches it only escaped, or as JSON that the script shows through `textContent`."""

import base64
import collections
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from hybridrl import __version__
from hybridrl.tracking.report import curves
from hybridrl.tracking.report.charts import COLOURS, colour, figure, plot
from hybridrl.tracking.report.curves import Curve
from hybridrl.tracking.report.runs import Run
from hybridrl.tracking.report.troubles import troubles

MAX_CHARTS = 300
_HERE = Path(__file__).parent
_PHASES = {
    "gen": "generation",
    "reward": "scoring",
    "old_log_prob": "old log-probs",
    "ref": "reference policy",
    "adv": "advantages",
    "update_critic": "critic update",
    "update_actor": "actor update",
    "update_weights": "weight sync",
    "dump_rollout_generations": "dumping rollouts",
    "testing": "validation",
    "save_checkpoint": "checkpoints",
}
_BETWEEN_STEPS = ("testing", "save_checkpoint")
MARK = "· HybridRL report</title>"  # By which a file is known to be a report, and so may be replaced.


def seconds_by_phase(run: Run) -> dict[str, float]:
    """Over the whole run. `other` is what the steps took beyond their phases."""
    spent = {name.removeprefix("timing_s/"): sum(run.values(name)) for name in run.series if name[:9] == "timing_s/"}
    rest = spent.pop("step", 0) - sum(seconds for phase, seconds in spent.items() if phase not in _BETWEEN_STEPS)
    return {_PHASES.get(phase, phase): x for phase, x in (spent | {"other": rest}).items() if x > 0}


def duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{figure(seconds / size)} {unit}"


def _summary(runs: Sequence[Run]) -> list[tuple[str, list[str]]]:
    def change(curve: Curve, run: Run) -> str:
        values, ends = run.values(name := curve.of(run)), run.ends(name)
        if not (name and ends):
            return figure(None)
        first, last = (values[0], values[-1]) if name.startswith("val") else ends
        return f"{figure(first, curve.share)} → " * (len(values) > 1) + figure(last, curve.share)

    shown = [curve for curve in curves.leading(runs) if curve not in (curves.STEP_KL, curves.GAP, curves.GRADIENT)]
    shown += [curves.STEP_TIME] * any(map(curves.STEP_TIME.of, runs))
    rows = [("Steps", [f"{run.steps:,}" for run in runs])]
    return rows + [(curve.title, [change(curve, run) for run in runs]) for curve in shown]


def _chart(curve: Curve, runs: Sequence[Run]) -> dict[str, Any]:
    metrics = ", ".join(dict.fromkeys(filter(None, map(curve.of, runs))))
    svg = Markup(plot(curve.lines(runs), curve.share))
    return {"title": curve.title, "metrics": metrics * (metrics != curve.title), "share": curve.share, "svg": svg}


def render(runs: Sequence[Run]) -> str:
    names = sorted({name for run in runs for name in run.series})
    times = [seconds_by_phase(run) for run in runs]
    overall: collections.Counter[str] = sum(map(collections.Counter, times), collections.Counter())
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = [(key, [run.settings.get(key, figure(None)) for run in runs]) for key in keys]
    known = [i for i, run in enumerate(runs) if run.settings]
    script, style = ((_HERE / name).read_text(encoding="utf-8") for name in ("page.js", "page.css"))
    groups = json.dumps([{"name": run.name, "groups": run.groups} for run in runs], separators=(",", ":"))
    # Parsed and written again, since what `json` takes for a number, such as NaN, a browser does not.
    groups = json.dumps(json.loads(groups, parse_constant=lambda _: None), separators=(",", ":"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string((_HERE / "page.html").read_text(encoding="utf-8")).render(
        runs=runs,
        version=__version__,
        troubles=[list(troubles(run)) for run in runs],
        summary=_summary(runs),
        leading=[_chart(curve, runs) for curve in curves.leading(runs)],
        others=[_chart(Curve(name, (name,)), runs) for name in names[:MAX_CHARTS]],
        left_out=len(names[MAX_CHARTS:]),
        times=times,
        # The last colour is the grey, for all the small ones.
        phases={phase: COLOURS[min(i, len(COLOURS) - 1)] for i, (phase, _) in enumerate(overall.most_common())},
        step_time=_chart(curves.STEP_TIME, runs) if any(map(curves.STEP_TIME.of, runs)) else None,
        settings=settings,
        differing=[(key, values) for key, values in settings if len({values[i] for i in known}) > 1],
        groups=Markup(groups.replace("<", "\\u003c")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup(style),
        colour=colour,
        duration=duration,
    )
