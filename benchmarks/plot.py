"""Plots time over the memory floor against size, per dtype, from `sbgemm bench` CSV files."""

import argparse
import csv
from pathlib import Path

import matplotlib.pyplot as plt

from jax_sbgemm._cli import cases
from jax_sbgemm._ir.dtypes import short_name

STYLES = {
    "jnp.matmul": {"color": "#d55e00", "marker": "s"},
    "multiply_sum": {"color": "#009e73", "marker": "^"},
    "torch": {"color": "#999999", "marker": "v"},
    "auto": {"color": "#0050a0", "marker": "o", "linewidth": 2.5},
}
LABELS = {"auto": "sb.gemm", "multiply_sum": "multiply and sum", "torch": "torch.matmul (cuBLAS)"}


def cubes_by_dtype(paths):
    found = {}
    for path in paths:
        for row in csv.DictReader(path.read_text().splitlines()):
            case = cases.parse(row["case"])
            if case == cases.Case(case.dtype, case.m, case.m, case.m):
                found.setdefault(short_name(case.dtype), {})[case.m] = row
    return {dtype: dict(sorted(rows.items())) for dtype, rows in found.items() if len(rows) > 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("tables", nargs="+", type=Path)
    options = parser.parse_args()
    cubes = cubes_by_dtype(options.tables)

    figure, grid = plt.subplots(
        2, -(-len(cubes) // 2), figsize=(11, 5.2), sharex=True, sharey=True, layout="constrained"
    )
    for axes, (dtype, rows) in zip(grid.flat, cubes.items(), strict=False):
        for name, style in STYLES.items():
            points = {size: float(row[name]) for size, row in rows.items() if row[name]}
            axes.plot(
                *[points.keys(), points.values()], label=LABELS.get(name, name), ms=4, **style
            )
        axes.set(title=dtype, xscale="log", yscale="log")
        axes.set_xticks([2, 8, 32, 128, 512], labels=[2, 8, 32, 128, 512])
        axes.set_yticks([1, 3, 10, 30, 100, 300], labels=[1, 3, 10, 30, 100, 300])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.supxlabel("m = n = k")
    figure.supylabel("time over the memory floor (1 is the limit)")
    figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
