"""When `auto` may take a native route in a program that spans devices."""

import itertools

from jax_sbgemm._ir import Device, Formula, within, without
from jax_sbgemm._ir.geometry import long_labels

# XLA has many ways to split a matrix and to overlap the traffic. Nobody needs them up to here.
_LONGEST_UNSPLIT_SIDE = 64


def objection(formula: Formula, device: Device) -> str:
    """To either native route. Empty if there is none."""
    if device.platform != "cuda" and not device.cpu:
        return f"the platform is {device.platform}"
    if (partition := device.partition) is None:
        return ""
    if partition.obstacle:
        return partition.obstacle
    sides = _matrix_labels(formula)
    if within(sides, partition.split):
        return "the matrices themselves are split over devices"
    if partition.hidden and max(formula.shape(sides), default=1) > _LONGEST_UNSPLIT_SIDE:
        return (
            f"automatic mesh axes may split matrices with a side over {_LONGEST_UNSPLIT_SIDE}; "
            "shard_map or explicit axes would show that they do not"
        )
    return ""


def _matrix_labels(formula: Formula) -> str:
    """The labels of the rows, columns and K, as against the batch.

    A shared factor makes a batch label look like one of those. A matrix's own lie closest together.
    """
    if not formula.is_product:
        return formula.labels[-2:]
    layouts = [long_labels(formula, each.labels) for each in formula.terms[0].factors]
    layouts.append(long_labels(formula, formula.labels))
    per_matrix = "".join(term.scale.labels for term in formula.terms if term.scale)
    # Each of the three is in two of the layouts, and not in the third.
    candidates = (
        list(without(within(first, second), third + per_matrix)) or [""]
        for first, second, third in (layouts[nth:] + layouts[:nth] for nth in range(3))
    )

    def distance(labels: str) -> int:
        places = ([*map(layout.index, within(labels, layout))] for layout in layouts)
        return sum(max(each) - min(each) for each in places if each)

    triples = map("".join, itertools.product(*candidates))
    return min(triples, key=lambda labels: (distance(labels), formula.extent(labels)))
