"""Draws the time of a training step, here and in PyTorch, from the JSON lines of run.py and peer.py.

Each workload gets a panel with a scale of its own. Where a workload and mode come twice, the later line counts.
The inference workloads are skipped.
"""

import argparse
import json
import math
import sys
from pathlib import Path

from workloads import is_inference

from convnet.support.errors import ConvnetError, concerning

try:
    import matplotlib
    from matplotlib.figure import Figure
except ImportError:
    sys.exit("error: this needs Matplotlib: pip install '.[benchmarks]' in the project's folder.")

OURS = "convnet"
LABELS = {
    OURS: "convnet",
    "autotuned": "PyTorch, max-autotune",
    "compiled": "PyTorch, compiled",
    "graph": "PyTorch, CUDA graph",
    "eager": "PyTorch, eager",
}
OUR_COLOR, PEER_COLOR = "#1f6feb", "#b1b8c0"

Times = dict[str, dict[str, float]]  # milliseconds, by workload and mode


def parse(line: str) -> dict:
    try:
        figures = {"mode": OURS} | json.loads(line)
        if isinstance(figures["workload"], str) and figures["mode"] in LABELS and 0 < figures["ms"] < math.inf:
            return figures
    except (ValueError, TypeError, KeyError):
        pass
    raise ConvnetError("this is not a line of run.py or peer.py, with a workload and its ms; remove it.")


def read_times(paths: list[Path]) -> tuple[Times, str]:
    """Returns the times, and their device and precision. Lines that are not JSON objects are skipped."""
    times: Times = {}
    settings = set()
    for path in paths:
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
            if line.lstrip().startswith("{"):
                with concerning(f"{path}, line {number}"):
                    figures = parse(line)
                if is_inference(figures["workload"]):
                    continue
                times.setdefault(figures["workload"], {})[figures["mode"]] = figures["ms"]
                if "device" in figures and "precision" in figures:
                    settings.add(f"{str(figures['device']).split('(', 1)[-1].rstrip(')')}, {figures['precision']}")
    if not times:
        raise ConvnetError("there are no figures; give files with what run.py and peer.py print.")
    if len(settings) > 1:
        raise ConvnetError(f"the figures are from {' and '.join(sorted(settings))}; draw one device and precision.")
    for workload, modes in times.items():
        if OURS not in modes or len(modes) < 2:
            raise ConvnetError(f"{workload} has only {', '.join(modes)}; add the output of `peer.py {workload}`.")
    return times, "".join(settings)


def three_digits(ms: float) -> str:
    return f"{ms:,.{max(2 - math.floor(math.log10(ms)), 0)}f}"


def draw(times: Times, setting: str) -> Figure:
    rows = [len(modes) for modes in times.values()]
    figure = Figure(figsize=(7.5, 0.4 + 0.2 * sum(rows) + 0.32 * len(rows)), layout="constrained")
    figure.suptitle(f"Milliseconds per training step{f' ({setting})' if setting else ''}")
    panels = figure.subplots(len(rows), squeeze=False, height_ratios=rows)[:, 0]
    for panel, (workload, modes) in zip(panels, times.items(), strict=True):
        shown = [mode for mode in reversed(LABELS) if mode in modes]
        colors = [OUR_COLOR if mode == OURS else PEER_COLOR for mode in shown]
        bars = panel.barh([LABELS[mode] for mode in shown], [modes[mode] for mode in shown], color=colors)
        panel.bar_label(bars, [three_digits(modes[mode]) for mode in shown], padding=3)
        speed = min(ms for mode, ms in modes.items() if mode != OURS) / modes[OURS]
        title = f"{workload}: {speed:.2f}x the speed of the fastest peer shown"
        panel.set_title(title, loc="left", fontsize="medium", fontweight="bold", pad=3, parse_math=False)
        panel.set(xticks=[], xlim=(0, 1.1 * max(modes.values())), frame_on=False)
        panel.tick_params(length=0)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="JSON lines")
    parser.add_argument("--output", type=Path, default=Path("speed.svg"), help="its extension picks the format")
    arguments = parser.parse_args()
    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": OURS})  # The same figures give the same file.
    metadata = {"Date": None} if arguments.output.suffix == ".svg" else None
    try:
        draw(*read_times(arguments.files)).savefig(arguments.output, metadata=metadata)
    except (ConvnetError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
