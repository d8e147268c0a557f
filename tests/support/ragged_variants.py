"""Ragged formulas that between them reach every axis that the rows can be, and every lookup."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle

from jax_sbgemm._ir import Operand, without
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._ir.ragged import GROUPS, ROWS, RaggedFormula
from jax_sbgemm._kernels.common.hardware import WGMMA_CAPABILITY
from jax_sbgemm._kernels.product.search import finalists
from jax_sbgemm._kernels.ragged import search
from jax_sbgemm._routes import machine


def uneven_sizes(groups, rows, seed=0):
    """By Zipf's law in a random order, with an empty group if there are over two."""
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(1, groups + 1) ** 1.5
    weights[2:3] = 0
    return rng.multinomial(rows, rng.permutation(weights / weights.sum())).astype(np.int32)


def ends_of(sizes, rows):
    """In Python's integers, which do not overflow."""
    totals = np.cumsum(np.maximum(np.asarray(sizes).astype(object), 0), axis=-1)
    return np.minimum(totals, rows).astype(np.int32)


def assert_ragged(result, formula, unit=None):
    """Against an einsum with a mask of each group's rows. The values must be finite."""
    rows, integer = formula.extent(ROWS), formula.dtype.kind in "iu"
    ends = ends_of(formula.sizes.value, rows)[..., None]
    starts = np.concatenate([0 * ends[..., :1, :], ends[..., :-1, :]], axis=-2)
    mask = (starts <= np.arange(rows)) & (np.arange(rows) < ends)
    inputs = ",".join([formula.a.labels, formula.b.labels, formula.sizes.labels + ROWS])
    spec = f"{inputs}->{formula.labels}".replace(ROWS, "R").replace(GROUPS, "G")
    *of_factors, of_result = formula.lookups

    def widened(operand, lookup):
        value = oracle.widen(operand.value, integer)
        value = value if lookup is None else value[np.asarray(lookup)]
        return value.conj() if operand.conjugate else value

    def total(a, b):
        with np.errstate(over="ignore"):
            sums = np.einsum(spec, a, b, mask.astype(a.real.dtype), optimize=True)
        return sums if of_result is None else sums[np.argsort(of_result)]

    a, b = map(widened, (formula.a, formula.b), of_factors)
    assert result.dtype == formula.dtype
    if integer:
        np.testing.assert_array_equal(result, total(a, b).astype(formula.dtype), strict=True)
        return
    terms = formula.extent(without(formula.a.labels, formula.labels + GROUPS))
    oracle.assert_close(result, total(a, b), total(abs(a), abs(b)), terms, unit)


@dataclasses.dataclass
class RaggedVariant:
    """`spec` is einsum's, with the sizes' labels third. `looked_up` has the roles with a lookup.

    `kernel`, `engine` and `tile` say what to take, whichever the planner prefers.
    """

    dtype: str
    spec: str
    sizes: str
    looked_up: str = ""
    result: str | None = None
    precision: str = "highest"
    kernel: str = ""
    engine: str = ""
    tile: tuple[int, ...] = ()
    seed: int = 0

    def __str__(self):
        return (
            " ".join([self.dtype, self.spec, self.sizes, self.looked_up]).strip().replace(" ", "-")
        )

    def formula(self):
        inputs, labels = self.spec.split("->")
        of_a, of_b, of_sizes = (*inputs.split(","), GROUPS)[:3]
        extents = {each[0]: int(each[1:]) for each in self.sizes.split()}
        rows, rng = extents[ROWS], np.random.default_rng(self.seed)
        dtype = jnp.dtype(self.result or self.dtype)
        accumulator = np.dtype("float32") if dtype.name in ("float16", "bfloat16") else dtype

        def factor(own, role, seed):
            table = {ROWS: rows // 3 + 1} if role in self.looked_up else {}
            value = oracle.random([(extents | table)[x] for x in own], self.dtype, self.seed + seed)
            lookup = rng.integers(len(value), size=rows, dtype=np.int32) if table else None
            return Operand(value, own, conjugate=seed == 1 and value.dtype.kind == "c"), lookup

        (a, lookup_of_a), (b, lookup_of_b) = factor(of_a, "A", 0), factor(of_b, "B", 1)
        order = rng.permutation(rows).astype(np.int32) if "D" in self.looked_up else None
        shape = [extents[label] for label in of_sizes]
        # Some rows are in no group.
        sets = range(self.seed, self.seed + int(np.prod(shape[:-1])))
        sizes = np.reshape([uneven_sizes(shape[-1], rows - rows // 9, x) for x in sets], shape)
        types = dtype, accumulator, self.precision, "kernel"
        lookups = lookup_of_a, lookup_of_b, order
        return search.oriented(
            RaggedFormula(a, b, Operand(sizes, of_sizes), labels, *types, lookups)
        )

    def plans(self, gpu):
        lacks_engine = (
            self.engine in ("warpgroup", "splitting") and gpu.capability != WGMMA_CAPABILITY
        )
        engine, tile = ("", ()) if lacks_engine else (self.engine, self.tile)
        return (
            each
            for each in search.candidates(self.formula().with_types(), gpu)
            if each.header.startswith(self.kernel) and each.engine.header.startswith(engine)
            if not tile or each.tile.mnk == tile
        )

    def plan(self, gpu=KNOWN_GPUS["sm_90"]):
        return finalists(self.plans(gpu), gpu, count=1)[0]

    def run(self, plan, gpu, jit=jax.jit):
        formula = self.formula()

        def run(a, b, ends, lookups):
            traced = dataclasses.replace(formula.with_values([a, b, ends]), lookups=lookups)
            return search.run_tiling(plan, traced, ends, gpu, jax.lax.optimization_barrier)

        ends = ends_of(formula.sizes.value, formula.extent(ROWS))
        return jit(run)(formula.a.value, formula.b.value, ends, formula.lookups)

    def assert_right(self, result):
        assert_ragged(result, self.formula(), 2.0**-10 if self.precision == "default" else None)

    def check(self):
        gpu = machine.describe("cuda").gpu
        self.assert_right(self.run(self.plan(gpu), gpu))


_by_wgmma = functools.partial(RaggedVariant, engine="warpgroup")
WARPGROUP = [
    _by_wgmma("bfloat16", "#k,@kn->#n", "#330 @3 k328 n136", tile=(192, 256, 64)),
    _by_wgmma("float16", "#k,@nk->#n", "#150 @2 k128 n128", "AD", tile=(128, 128, 64)),
    _by_wgmma("bfloat16", "@km,#nk->#mn", "#5 @2 m72 k40 n80", "B", tile=(64, 128, 64)),
    _by_wgmma("bfloat16", "#k,#n->@kn", "#3000 @4 k56 n104", "A", tile=(64, 128, 32)),
    _by_wgmma("float16", "#k,#n->@kn", "#900 @3 k72 n136", result="float32", tile=(128, 256, 64)),
    RaggedVariant(
        "float32", "#k,@kn->#n", "#330 @3 k72 n40", "A", kernel="pipelined", engine="splitting"
    ),
    RaggedVariant("int16", "#k,#n->@kn", "#900 @3 k72 n32", kernel="pipelined", engine="splitting"),
]

RAGGED = [
    # The rows are a side of the matrix.
    RaggedVariant("float32", "#k,@kn->#n", "#700 @37 k8 n8", kernel="small"),
    RaggedVariant("bfloat16", "#k,@nk->#n", "#301 @5 k19 n21", kernel="small", engine="float"),
    RaggedVariant("int8", "#k,@kn->#n", "#150 @4 k301 n35", kernel="pipelined", engine="limb"),
    RaggedVariant("complex64", "vk#,@kn,v@->vn#", "v2 #90 @3 k5 n3"),
    RaggedVariant("float32", "#k,@kn->#n", "#200 @7 k16 n12", "AD", precision="default"),
    RaggedVariant("float16", "#k,@k->#", "#400 @3 k7", "AD"),
    # They are a batch.
    RaggedVariant("float32", "@mk,#kn->#mn", "#120 @6 m8 k8 n3", "BD"),
    RaggedVariant("float64", "#mk,#kn->#mn", "#70 @1 m5 k3 n2", "A"),
    RaggedVariant("uint16", "#mk,kn->#mn", "#7 @1 m71 k67 n45", "A", kernel="small"),
    # They are summed.
    RaggedVariant("float32", "#k,#n->@kn", "#40001 @5 k13 n15"),
    RaggedVariant("bfloat16", "v#k,#n,v@->v@kn", "v2 #2100 @4 k24 n17", "B", engine="float"),
    RaggedVariant("int32", "#kc,#nc->@kn", "#4000 @3 k4 n6 c3", "AB"),
    RaggedVariant("float64", "#k,#n->@kn", "#50 @9 k40 n33"),
    RaggedVariant("float32", "#k,#n->@kn", "#1500 @90 k20 n24"),
    *WARPGROUP,
]
