"""Write one self-contained HTML page about one or more runs, or one of their curves as an SVG."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hybridrl.errors import HybridRLError, did_you_mean
from hybridrl.runtime.files import require_replaceable, write_text
from hybridrl.tracking.report.charts import SVG_MARK, Line, picture
from hybridrl.tracking.report.curves import REWARD
from hybridrl.tracking.report.page import MARK, render
from hybridrl.tracking.report.runs import Run, read_runs
from hybridrl.tracking.report.troubles import troubles
from hybridrl.trainer.cli import command_name, explained_errors


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(command_name(), description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, a folder of runs, or a metrics.jsonl")
    parser.add_argument("-o", "--output", type=Path, default="report.html", help="an .html (report.html) or .svg file")
    parser.add_argument(
        "--metric", action="append", help="for an SVG: the metric to draw (the reward); can be repeated"
    )
    parser.add_argument("--title", help="for an SVG: its title")
    options = parser.parse_intermixed_args(argv)
    output, svg = options.output.expanduser(), options.output.suffix.lower() == ".svg"
    with explained_errors((), OSError):
        if not svg and output.suffix.lower() not in (".html", ".htm"):
            raise HybridRLError(f"--output {output} must end in .html or .svg.")
        if not svg and (options.metric or options.title):
            raise HybridRLError("--metric and --title are for one curve. Add --output curve.svg.")
        require_replaceable(output, "--output", *(("curve", SVG_MARK) if svg else ("report", MARK)))
        runs = read_runs(options.runs, settings=not svg)
        text = _curve(runs, options.metric, options.title) if svg else render(runs)
        output.parent.mkdir(parents=True, exist_ok=True)
        write_text(output, text)
    for run in runs:
        for line in (*run.notes, *(f"{trouble.title}. {trouble.evidence}" for trouble in troubles(run))):
            print(f"{run.name}: {line}")
    print(f"The {'curve' if svg else 'report'} is in {output.resolve()}")


def _curve(runs: Sequence[Run], metrics: list[str] | None, title: str | None) -> str:
    names, lines = metrics or [REWARD.metrics[0]], list[Line]()
    for name in names:
        if not (having := [run for run in runs if name in run.series]):
            hint = did_you_mean(name, {known for run in runs for known in run.series})
            raise HybridRLError(f"--metric: no run has {name}.{hint}")
        for run in having:
            label = f"{run.name}: {name}" if len(runs) > 1 else name
            lines.append(Line(label, run.series[name], len(lines), name.startswith("val"), run.changes))
    return picture(title or (", ".join(metrics) if metrics else REWARD.title), lines)


if __name__ == "__main__":
    main()
