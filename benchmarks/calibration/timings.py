"""Reads and writes benchmarks/h100/tilings.csv: the times of several plans for each case.

A case is a dtype, an einsum and its sizes, then any of `axpy`, `tf32` and `gradients`, as in
`f32 xmk,kn->xmn x1000 m3 n3 k3 axpy`. It stands on its first row only. A row is a tiling, and one
without a time is the follower of the row above. A split K is timed without its second launch.
"""

import csv
import re
from pathlib import Path

import jax.numpy as jnp

from jax_sbgemm._ir import dtypes
from jax_sbgemm._ir.formula import ArrayType, Formula, Operand, Term
from jax_sbgemm._ir.geometry import orient
from jax_sbgemm._kernels.common.layout import plain_layouts
from jax_sbgemm._kernels.common.problem import TileShape
from jax_sbgemm._kernels.engines import ENGINES
from jax_sbgemm._kernels.engines.engine import ThreadLayout
from jax_sbgemm._kernels.pair.plan import Pair, share_tile
from jax_sbgemm._kernels.pair.search import leader_first
from jax_sbgemm._kernels.product.search import KERNELS, problems

FILE = Path(__file__).parents[1] / "h100/tilings.csv"
COUNTS = ("threads", "k_slices", "stages", "splits", "blocks_per_sm")
COLUMNS = ("case", "us", "kernel", "group", "tile", "engine", "thread_layouts", "padding", *COUNTS)
DTYPES = {short: jnp.dtype(name) for name, short in dtypes.SHORT_NAMES.items()}


def formulas_of(case):
    """Oriented: the product, or its two gradients with the leader first."""
    name, spec, *words = case.split()
    dtype, sizes = DTYPES[name], {x[0]: int(x[1:]) for x in words if x[1:].isdigit()}
    accumulator = jnp.dtype("float32") if dtypes.is_half(dtype) else dtype
    scalar = Operand(ArrayType((), accumulator), "", nonzero=True) if "axpy" in words else None

    def product(*layouts):
        a, b, c = (Operand(ArrayType(tuple(map(sizes.get, x)), dtype), x) for x in layouts)
        terms = (Term((a, b), scalar), Term((c,), scalar))[: 2 if scalar else 1]
        return Formula(
            terms, c.labels, dtype, accumulator, "default" if "tf32" in words else "highest"
        )

    a, b, d = re.split(",|->", spec)
    if "gradients" in words:
        return leader_first([product(d, b, a), product(a, d, b)])[0]
    return (orient(product(a, b, d)),)


def read(file=FILE):
    """By case, each plan with its microseconds."""
    timings = {}
    with open(file) as lines:
        for row in csv.DictReader(lines):
            if row["case"]:
                timed, formulas = timings.setdefault(row["case"], []), formulas_of(row["case"])
                options = [list(problems(formula)) for formula in formulas]
            if row["us"]:
                timed.append((_tiling(row, options[0]), float(row["us"])))
            else:
                timed[-1] = share_tile(timed[-1][0], _tiling(row, options[1])), timed[-1][1]
    return timings


def write(timings, file=FILE):
    with open(file, "w") as lines:
        writer = csv.writer(lines, lineterminator="\n")
        writer.writerow(COLUMNS)
        for case, timed in timings.items():
            for nth, (plan, microseconds) in enumerate(timed):
                first, *others = rows_of(plan)
                writer.writerow([case * (nth == 0), f"{microseconds:.4g}", *first])
                writer.writerows(["", "", *row] for row in others)


def rows_of(plan):
    """What tells a plan from the others of its case."""
    return tuple(map(_row, (plan.leader, plan.follower) if isinstance(plan, Pair) else [plan]))


def _row(tiling):
    problem, tile, engine = tiling.problem, tiling.tile, tiling.engine
    own = {role: each for role, each in tiling.layouts.items() if not each.from_leader}
    plain = plain_layouts(problem, tile, skew=False)
    skew = any(each.skewed != plain[role].skewed for role, each in own.items())
    plain = plain_layouts(problem, tile, skew)
    padded = {
        role: x.dimensions[:2] for role, x in own.items() if x.dimensions != plain[role].dimensions
    }
    return (
        tiling.header,
        problem.group + "/" * problem.split,
        # A size is marked with ! if it is the whole axis, and with * if the group merges into it.
        " ".join(
            f"{n}{'!' * tile.whole[x]}{'*' * (x == tile.merged_axis)}"
            for x, n in enumerate(tile.sizes)
        ),
        engine.header.removesuffix("_engine"),
        " ".join(".".join(map(str, each)) for each in (engine.rows, engine.columns, engine.k)),
        " ".join(
            ["skew"] * skew + [f"{role}{x.pitch}.{y.pitch}" for role, (x, y) in padded.items()]
        ),
        *(getattr(tiling, name) for name in COUNTS),
    )


def _tiling(row, options):
    problem = next(x for x in options if x.group + "/" * x.split == row["group"])
    words = row["tile"].split()
    merged_axis = next((axis for axis, word in enumerate(words) if "*" in word), -1)
    sizes = tuple(int(word.rstrip("!*")) for word in words)
    tile = TileShape(sizes, tuple("!" in word for word in words), merged_axis)
    layouts = plain_layouts(problem, tile, "skew" in row["padding"])
    for role, *pitches in re.findall(r"([ABCD])(\d+)\.(\d+)", row["padding"]):
        *lines, inner = layouts[role].dimensions
        lines = (x._replace(pitch=int(pitch)) for x, pitch in zip(lines, pitches, strict=True))
        layouts[role] = layouts[role]._replace(dimensions=(*lines, inner))
    engine = next(each for each in ENGINES if each.header == f"{row['engine']}_engine")
    threads = (ThreadLayout(*map(int, each.split("."))) for each in row["thread_layouts"].split())
    kernel = next(each for each in KERNELS if each.header == row["kernel"])
    counts = {name: int(row[name]) for name in COUNTS}
    return kernel(problem=problem, tile=tile, layouts=layouts, engine=engine(*threads), **counts)
