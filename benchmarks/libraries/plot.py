"""Plots the gains on other people's libraries, from the CSV of `python -m benchmarks.libraries`.

python -m benchmarks.libraries.plot docs/libraries.png benchmarks/h100/libraries.csv
"""

import argparse
import csv
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {
    "dynamax_kalman": "dynamax: Kalman smoother",
    "dynamax_parallel_kalman": "dynamax: parallel Kalman filter",
    "dynamiqs_mesolve": "dynamiqs: master equation",
    "dynamiqs_grape": "dynamiqs: pulse propagators",
    "jaxlie_pose_graph": "jaxlie: pose-graph Jacobians",
    "fmmax_mirror": "fmmax: layered mirror",
    "diffrax_stiff": "diffrax: stiff solver",
}
FASTER, TIED, SLOWER = "#0050a0", "#999999", "#d55e00"
TIE = 0.03  # Timings this close cannot be told apart.


def title(row):
    name, _, gradient = row["program"].partition("/")
    return TITLES.get(name, name) + ", gradient" * bool(gradient)


def rounded(number):
    return f"{number:.{2 - (number >= 3) - (number >= 30)}f}"


def draw(rows):
    rows = sorted(rows, key=lambda row: float(row["gain"]))
    titles, gains = [*map(title, rows)], [float(row["gain"]) for row in rows]
    colours = [FASTER if x > 1 + TIE else SLOWER if x < 1 - TIE else TIED for x in gains]
    figure, axes = plt.subplots(figsize=(9, 0.9 + 0.3 * len(rows)), layout="constrained")
    # The bars start at 1, since a logarithmic axis has no zero. An edge keeps a tie visible.
    axes.barh(titles, [x - 1 for x in gains], 0.7, 1, color=colours, edgecolor=colours, lw=2)
    axes.axvline(1, color="black", lw=0.8)
    for place, (row, gain) in enumerate(zip(rows, gains, strict=True)):
        beside = {"xytext": (6, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(f"{rounded(gain)}x", (max(gain, 1), place), weight="bold", **beside)
        times = " → ".join(rounded(float(row[x])) for x in ("stock_ms", "accelerate_ms"))
        edge = axes.get_yaxis_transform()
        axes.annotate(f"{times} ms", (1, place), xycoords=edge, color="0.4", **beside)
    axes.set(xscale="log", xlabel="times as fast with sb.accelerate as in stock JAX")
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
    axes.set_xticks(ticks, labels=map(str, ticks))
    axes.set(xlim=(min(1, *gains) / 1.15, max(1, *gains) * 1.7), ylim=(-0.6, len(rows) - 0.4))
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image", type=Path)
    parser.add_argument("table", type=Path)
    options = parser.parse_args(arguments)
    table = csv.DictReader(options.table.read_text().splitlines())
    rows = [row for row in table if row["library"] == "theirs"]
    if failed := [row["program"] for row in rows if row["right"] != "True"]:
        parser.error(f"{', '.join(failed)} failed or gave a wrong result, and so has no gain")
    if not rows:
        parser.error(f"{options.table} has no program written with another's library")
    draw(rows).savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
