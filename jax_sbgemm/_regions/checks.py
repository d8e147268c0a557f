"""Prints the array IR, and verifies that it is well formed."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, dtypes
from jax_sbgemm._regions.ir import Access, Block, Op, Region, Var
from jax_sbgemm._regions.ops import OPS


def show(region: Region) -> str:
    numbers = itertools.count()

    def defined(variables: Sequence[Var], names: dict[Var, str]) -> str:
        names.update({each: f"%{next(numbers)}" for each in variables})
        return ", ".join(f"{names[each]}: {dtypes.type_name(each.type)}" for each in variables)

    def lines(block: Block, names: dict[Var, str], indent: str) -> Iterator[str]:
        for op in block.ops:
            parts = [*(names[each] for each in op.operands), *_attributes(op)]
            results = f"{defined(op.results, names)} = " if op.results else ""
            yield f"{indent}{results}{op.kind} {', '.join(parts)}"
            for inner in op.blocks:
                own = dict(names)
                yield f"{indent}  block({defined(inner.arguments, own)})"
                yield from lines(inner, own, indent + "    ")
        if block.results:
            yield f"{indent}yield {', '.join(names[each] for each in block.results)}"

    inputs, outputs = (
        ", ".join(map(_access, each)) for each in (region.inputs, region.outputs + region.sums)
    )
    return "\n".join([f"region ({inputs}) -> ({outputs})", *lines(region.body, {}, "  ")])


def _access(access: Access) -> str:
    steps = f"{access.steps} x " if access.steps else ""
    if access.target is not None:
        return f"{dtypes.type_name(access.type)} in target {access.target}"
    layout = " strided" if access.strides else " shared" if access.is_shared else ""
    return f"{steps}{dtypes.type_name(access.type)}{layout}"


def _attributes(op: Op) -> list[str]:
    if op.kind == "constant":
        values = np.frombuffer(op.attribute("content"), op.type.dtype)
        return [np.array2string(values, threshold=6, max_line_width=1000)]
    if op.kind == "product":
        labels = (each.labels + "*" * each.conjugate for each in op.attribute("roles"))
        return [f"{','.join(labels)}->{op.attribute('kept')}"]
    return [f"{name}={value}" for name, value in op.attributes]


def verify(region: Region) -> None:
    """Raises ValueError, with the first op that is malformed."""

    def check(block: Block, visible: set[Var]) -> None:
        visible = visible | {*block.arguments}
        for op in block.ops:
            if fault := _fault(op, visible, region):
                raise ValueError(f"{op.kind} {fault}")
            for inner in op.blocks:
                check(inner, visible if op.kind == "switch" else set())
            visible.update(op.results)
        if not visible.issuperset(block.results):
            raise ValueError("a block yields a value that is not defined there")

    check(region.body, set())
    stores = (op for op in region.body.walk() if op.kind == "store")
    stored = sorted((bool(op.attribute("adds")), op.attribute("array")) for op in stores)
    groups = enumerate((region.outputs, region.sums))
    if stored != [(adds, nth) for adds, arrays in groups for nth in range(len(arrays))]:
        raise ValueError("each result must be stored once")


def _fault(op: Op, visible: set[Var], region: Region) -> str:
    if not visible.issuperset(op.operands):
        return "uses a value that is not defined there"
    if not visible.isdisjoint(op.results):
        return "defines a value again"
    if op.kind in ("load", "store"):
        arrays = region.sums if op.attribute("adds") else region.outputs
        access = (region.inputs if op.kind == "load" else arrays)[op.attribute("array")]
        value, *step = (op.results + op.operands)[: 1 if op.attribute("steps") is not None else 2]
        return (
            "" if (value.type, bool(step)) == (access.type, access.steps > 0) else "fits no array"
        )
    results = _types(op.results)
    if any(_types(each.results) != results for each in op.blocks[op.kind == "while" :]):
        return "has a block that yields other types"
    if op.kind == "while" and any(each.type.dtype != bool for each in op.blocks[0].results):
        return "has a test that yields no flags"
    if op.kind in ("for", "while"):
        taken = _types(op.blocks[-1].arguments[op.kind == "for" :])
        fits = taken == _types(op.operands) and taken[len(taken) - len(results) :] == results
        return "" if fits else "carries other types than its block takes"
    return "" if op.kind == "switch" or op.kind in OPS else "is no kind of op"


def _types(variables: Sequence[Var]) -> list[ArrayType]:
    return [each.type for each in variables]
