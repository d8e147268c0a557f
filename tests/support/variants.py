"""Formulas that between them reach every kernel, engine and way of staging, on ragged batches."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import oracle

from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._ir.formula import Formula, Operand, Slice, Term
from jax_sbgemm._ir.geometry import orient
from jax_sbgemm._kernels import family_of
from jax_sbgemm._kernels.common.hardware import WGMMA_CAPABILITY
from jax_sbgemm._kernels.pair.search import leader_first
from jax_sbgemm._kernels.product.search import candidates, finalists
from jax_sbgemm._routes import machine


@dataclasses.dataclass
class Variant:
    """`spec` is einsum's, with alpha's labels third. `c` and `beta` are the labels of those.

    `kernel`, `engine` and `merged` say what to take, whichever the planner prefers.
    "geam" has one factor. `slices` says, for A, B and C, how each is cut from a larger array that
    is otherwise NaN or noise: "x1+2" starts label x at 1, with a step of 2.
    """

    dtype: str
    spec: str
    sizes: str
    c: str | None = None
    beta: str = ""
    result: str | None = None
    precision: str = "highest"
    kernel: str | None = None
    engine: str | None = None
    merged: bool = False
    slices: tuple[str, ...] = ()

    def __str__(self):
        return " ".join([self.dtype, self.spec, self.sizes, *self.slices]).replace(" ", "-")

    def formula(self):
        inputs, labels = self.spec.split("->")
        sizes = {each[0]: int(each[1:]) for each in self.sizes.split()}
        dtype = jnp.dtype(self.result or self.dtype)
        accumulator = np.dtype("float32") if dtype.name in ("float16", "bfloat16") else dtype

        def operand(own, dtype, seed):
            value = oracle.random([sizes[label] for label in own], dtype, seed)
            return Operand(value, own, conjugate=seed == 1 and value.dtype.kind == "c")

        named, count = inputs.split(","), 1 if self.kernel == "geam" else 2
        factors = tuple(
            operand(own, self.dtype, seed) for seed, own in enumerate(named[:count], 2 - count)
        )
        alpha = named[count:]
        terms = [Term(factors, operand(alpha[0], accumulator, 2) if alpha else None)]
        if self.c is not None:
            terms.append(Term((operand(self.c, dtype, 3),), operand(self.beta, accumulator, 4)))
        cuts = iter(self.slices)
        terms = [Term(tuple(_sliced(x, next(cuts, "")) for x in t.factors), t.scale) for t in terms]
        formula = Formula(tuple(terms), labels, dtype, accumulator, self.precision, "kernel")
        return orient(formula) if formula.is_product else formula

    def formulas(self):
        return [self.formula()]

    def plan(self, gpu=KNOWN_GPUS["sm_90"]):
        types = [formula.with_types() for formula in self.formulas()]
        if self.kernel in (None, "geam"):
            return family_of(types).best_plan(types, gpu)
        # A GPU with slower f64 is offered no engine that widens.
        widens = self.engine == "double" and gpu.rates.double < gpu.rates.single
        engine = "fma" if widens else self.engine
        engine = None if engine == "splitting" and gpu.capability != WGMMA_CAPABILITY else engine
        fitting = (
            each
            for each in candidates(*types, gpu)
            if each.header == self.kernel and each.engine.header.startswith(engine or "")
        )
        fitting = (each for each in fitting if each.merged_lines or not self.merged)
        return finalists(fitting, gpu, count=1)[0]

    def check(self):
        gpu = machine.describe("cuda").gpu
        check_plan(self.plan(gpu), self.formulas(), gpu)


def _sliced(operand, cuts):
    """The larger array ends with the slice's last element, so nothing past that may be read."""
    if not cuts:
        return operand
    part, given = operand.value, {x[0]: map(int, x[1:].split("+")) for x in cuts.split()}
    slices = [
        Slice(x, *given.get(x, (0, 1)), n) for x, n in zip(operand.labels, part.shape, strict=True)
    ]
    shape = [each.start + (each.size - 1) * each.step + 1 for each in slices]
    whole = np.full(shape, 77 if part.dtype.kind in "iu" else np.nan, part.dtype)
    whole[_index(slices)] = part
    kept = tuple(each for each in slices if each.label in given)
    return dataclasses.replace(operand, value=whole, slices=kept)


def _index(slices):
    return tuple(
        slice(each.start, each.start + each.size * each.step, each.step) for each in slices
    )


def run_plan(plan, formulas, gpu):
    def run(values):
        return family_of(formulas).run(plan, [*map(Formula.with_values, formulas, values)], gpu)

    return jax.jit(run)([[each.value for each in formula.operands] for formula in formulas])


def check_plan(plan, formulas, gpu):
    for result, formula in zip(run_plan(plan, formulas, gpu), formulas, strict=True):
        assert_formula(result, formula)


class Gradients(Variant):
    """Both gradients of the product, in one launch."""

    def __str__(self):
        return f"gradients-of-{super().__str__()}"

    def formulas(self):
        formula = self.formula()
        (a, b), scale = formula.terms[0].factors, formula.terms[0].scale
        shape = formula.shape(formula.labels)
        cotangent = Operand(oracle.random(shape, formula.dtype, 5), formula.labels)
        gradients = [
            dataclasses.replace(formula, terms=(Term(factors, scale),), labels=labels)
            for factors, labels in (((cotangent, b), a.labels), ((a, cotangent), b.labels))
        ]
        return leader_first(gradients)[0]


def assert_formula(result, formula):
    integer = formula.dtype.kind in "iu"

    def total(prepare):
        shape, sums = formula.shape(formula.labels), []
        for term in formula.terms:
            spec = ",".join([*(each.labels for each in term.operands), formula.labels])
            arrays = [prepare(each) for each in term.operands]
            ones = np.ones(shape, arrays[0].dtype)
            sums.append(np.einsum(f"{spec}->{formula.labels}", *arrays, ones, optimize=True))
        return sum(sums[1:], sums[0])

    def widened(operand):
        value = oracle.widen(np.asarray(operand.value)[_index(operand.all_slices)], integer)
        return value.conj() if operand.conjugate else value

    with np.errstate(over="ignore"):
        expected = np.asarray(total(widened))
    if integer:
        np.testing.assert_array_equal(result, expected.astype(formula.dtype))
        return
    magnitude = total(lambda operand: np.abs(widened(operand)))
    unit = 2.0**-10 if formula.precision == "default" else None
    oracle.assert_close(result, expected, magnitude, math.prod(formula.shape(formula.summed)), unit)


VARIANTS = [
    # The small kernel.
    Variant("float32", "xmk,xkn->xmn", "x301 m3 n3 k3"),
    Variant("float32", "xmk,xnk->xmn", "x21 m8 n16 k32"),
    Variant("float64", "xmk,xkn,x->xmn", "x7 m12 n16 k14", c="xmn"),
    Variant("complex64", "xkm,xnk,->xmn", "x9 m16 n16 k16", c="n"),
    Variant("complex128", "mk,xkn->xmn", "x67 m3 n5 k2"),
    Variant("float16", "xmk,xkn->xmn", "x5 m3 n3 k3"),
    Variant("int8", "xkm,xkn->xmn", "x1100 m3 n2 k3"),
    Variant("float32", "xmk,xkn->xmn", "x5 m31 n29 k27"),
    Variant("float32", "xk,xk->x", "x11 k2700", kernel="small"),
    Variant("float32", "xmk,kn->xmn", "x1500 m2 n3 k3"),
    Variant("float32", "xymk,ykn,xy->xymn", "x37 y3 m3 n3 k3"),
    Variant("float64", "mkx,knx->mnx", "x70 m3 n4 k5", c="mnx"),
    Variant("uint8", "mkx,knx->mnx", "x701 m3 n4 k5"),
    Variant("uint16", "mxk,kxn->xmn", "x9 m3 n5 k7"),
    Variant("uint16", "mxk,kxn->xmn", "x9 m3 n17 k19"),
    Variant("bfloat16", "xmk,xkn->xmn", "x5 m33 n33 k33"),
    Variant("float16", "xkm,xnk,x->xmn", "x5 m32 n32 k32", c="xmn"),
    Variant("int8", "xmk,xkn->xmn", "x3 m64 n64 k64", result="int32"),
    Variant("uint16", "xkm,xnk->xmn", "x3 m34 n42 k38"),
    Variant("int32", "xmk,xkn,->xmn", "x2 m32 n40 k64", c="xmn"),
    Variant("complex64", "xmk,xkn->xmn", "x3 m32 n40 k48", kernel="small"),
    Variant("float16", "mk,kn->mn", "m70 n301 k24"),
    # One factor shared by the group, which stays in registers.
    Variant("int8", "km,xnk->xmn", "x150 m24 n13 k9"),
    Variant("float16", "xkm,kn->xmn", "x37 m16 n23 k15"),
    Variant("complex64", "km,xnk->xmn", "x19 m5 n10 k18"),
    Variant("uint64", "mk,xkn->xmn", "x9 m25 n18 k29"),
    Variant("int64", "xkm,kn->xmn", "x21 m19 n19 k19"),
    # One factor shared by the group, whose members merge into rows or columns.
    Variant("float32", "mk,xkn,x->xmn", "x150 m24 n2 k20", c="xmn", beta="x"),
    Variant("int16", "xkm,kn->xmn", "x70 m5 n31 k29"),
    Variant("float64", "mk,xkn->xmn", "x50 m60 n3 k400", kernel="pipelined", merged=True),
    # The pipelined kernel.
    Variant("float32", "xmk,xkn->xmn", "x150 m4 n4 k4100"),
    Variant("float64", "km,kn,->mn", "m8 n8 k20001", c="mn"),
    Variant("float32", "xmk,xkn->xmn", "x1 m75 n133 k610", kernel="pipelined", engine="double"),
    Variant("float32", "xmk,xkn->xmn", "x1 m70 n45 k611", precision="default"),
    Variant("bfloat16", "xmk,xkn->xmn", "x1 m73 n51 k1243", kernel="pipelined", engine="float"),
    Variant("int8", "xkm,xnk->xmn", "x1 m41 n35 k2301", kernel="pipelined", engine="limb"),
    Variant("int64", "mk,kn->mn", "m32 n32 k330", kernel="pipelined", engine="limb"),
    Variant(
        "float32", "mkx,knx->mnx", "x24 m35 n20 k21", c="mnx", kernel="pipelined", engine="fma"
    ),
    # Sums over the batch.
    Variant("float32", "xmn,xkn->mk", "x9001 m3 n3 k3"),
    Variant("complex64", "xmk,xmn,x->kn", "x301 m5 n4 k3"),
    Variant("float16", "xmn,xkn->mk", "x41 m32 n32 k32", kernel="pipelined", engine="float"),
    Variant("float32", "xymn,xykn->xmk", "x70 y3 m2 n3 k4"),
    Variant("float64", "xmn,kn->mk", "x50 m4 n3 k2"),
    # The kernel for geam.
    Variant("float32", "mn,->mn", "m300 n132", c="nm", kernel="geam"),
    Variant("complex64", "xnm,x->xmn", "x301 m3 n5", c="xmn", kernel="geam"),
    Variant("bfloat16", "xnm->xmn", "x2 m231 n150", c="n", kernel="geam"),
    Variant("int8", "mnx->xmn", "x70 m12 n20", c="nxm", kernel="geam"),
]

_in_limbs = functools.partial(Variant, kernel="pipelined", engine="splitting")
SPLITTING = [
    _in_limbs("float32", "xmk,xkn,x->xmn", "x2 m131 n33 k75", c="xmn"),
    _in_limbs("complex64", "xkm,nk->xmn", "x2 m66 n20 k41"),
    _in_limbs("int8", "xmk,xkn->xmn", "x2 m70 n64 k208", result="int32"),
    _in_limbs("int32", "xkm,xnk->mn", "x3 m65 n36 k100"),
    _in_limbs("uint64", "mk,kn->mn", "m67 n17 k70"),
]

SLICED = [
    Variant("float32", "xmk,xkn->xmn", "x37 m6 n6 k6", slices=("x0+2", "x1+2")),
    Variant("float32", "xmk,xkn->xmn", "x301 m3 n3 k3", c="xmn", slices=("x1+1", "x2+3", "x5+1")),
    Variant("bfloat16", "xymk,xynk->xymn", "x3 y5 m17 n19 k9", slices=("y1+2", "x1+1 y2+1")),
    Variant("complex64", "xmn,xkn->mk", "x301 m5 n4 k3", c="mk", slices=("x1+2", "x3+1")),
    Variant(
        "int8", "xkm,xnk->xmn", "x2 m41 n35 k2301", kernel="pipelined", slices=("x1+2", "x1+1")
    ),
]

PAIRS = [
    Gradients("float32", "xmk,xkn->xmn", "x601 m3 n5 k2"),
    Gradients("bfloat16", "xmk,xnk,->xmn", "x37 m16 n24 k17"),
    Gradients("float32", "mk,xkn->xmn", "x4001 m3 n3 k3"),
    Gradients("float64", "xmk,kn->xmn", "x301 m5 n12 k9"),
    Gradients("complex64", "mk,xkn,x->xmn", "x1203 m4 n6 k5"),
    Gradients("float16", "mk,xkn->xnm", "x46 m9 n30 k26"),
    Gradients("float32", "xmk,nk,->xnm", "x175 m2 n16 k16"),
    Gradients("float64", "kmx,knx->mnx", "x139 m9 n6 k15"),
]
