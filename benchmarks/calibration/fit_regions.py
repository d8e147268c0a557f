"""Fits the terms of the regions' cost model to the times of their kernels, and prints them.

python -m benchmarks.calibration.fit_regions

After a change to the generated code, first time the kernels again with measure_regions.py. None of
them is compact or passes 7,000 instructions, so the search allows for those by hand.
"""

import csv
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from jax_sbgemm._kernels.calibration import H100, REGION
from jax_sbgemm._regions.cuda import cost

FILE = Path(__file__).parents[1] / "h100/region-kernels.csv"
FITTED = REGION._fields[: REGION._fields.index("launch")]
GUESSES = (2000, 160, 40, 0.3, 3, 1, 8000, 1, 0.02, 0.5, 24, 0.1, 0.03, 3, 0.8, 4)
# The further weight of an error among one expression's kernels, which decides the choice.
RANKING = 3


def read():
    """A row for each kernel of an expression."""
    with FILE.open() as lines:
        return [
            {x: y if x == "case" else float(y) for x, y in row.items()}
            for row in csv.DictReader(lines)
        ]


def estimate(row, costs):
    work, block = (
        kind(*(row[x] for x in kind._fields if x in row)) for kind in (cost.Work, cost.Blocks)
    )
    gpu = replace(H100, bandwidth=row["bandwidth"])
    return cost.seconds(work, block, row["problems"], row["moved"], gpu, costs)


def errors(rows, costs):
    """The logarithm of each estimate over its time."""
    return np.log([estimate(row, costs) / row["seconds"] for row in rows])


def regrets(rows, costs):
    """For each expression, the time of the kernel that is ranked first over the best one's."""
    for _, group in itertools.groupby(rows, lambda row: row["case"]):
        kernels = list(group)
        first = min(kernels, key=lambda row: estimate(row, costs))
        yield first["seconds"] / min(row["seconds"] for row in kernels)


def fit(rows):
    def costs(logarithms):
        return REGION._replace(**dict(zip(FITTED, np.exp(logarithms).tolist(), strict=True)))

    start, cases = np.log(GUESSES), np.unique([x["case"] for x in rows], return_inverse=True)[1]

    # A weak pull toward the guesses holds the terms that the timings barely show.
    def residuals(x):
        error = errors(rows, costs(x))
        mean_of_case = (np.bincount(cases, error) / np.bincount(cases))[cases]
        return np.concatenate([error + RANKING * (error - mean_of_case), 0.05 * (x - start)])

    return costs(least_squares(residuals, start, loss="soft_l1", f_scale=0.1).x)


if __name__ == "__main__":
    rows = read()
    costs = fit(rows)
    print(*(f"{name} = {getattr(costs, name):.3g}" for name in FITTED), sep="\n")
    ratios, regret = np.exp(errors(rows, costs)), list(regrets(rows, costs))
    print(
        "estimate over time, by percentile 0, 5, 50, 95, 100:",
        np.percentile(ratios, [0, 5, 50, 95, 100]).round(2),
    )
    print(f"regret: {np.mean(regret):.3f} on average, {max(regret):.3f} at worst")
