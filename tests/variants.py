"""Formulas that between them reach every kernel, engine and way of staging, on ragged batches."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import oracle

from jax_sbgemm._plan import geam_tiling
from jax_sbgemm._plan.device import KNOWN_GPUS
from jax_sbgemm._plan.formula import Formula, Operand, Term
from jax_sbgemm._plan.geometry import orient
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.pairing import best_pair, leader_first
from jax_sbgemm._plan.tile_search import best_tiling, candidates, finalists
from jax_sbgemm._routes import kernel, machine


@dataclasses.dataclass
class Variant:
    """`spec` is einsum's, with alpha's labels third. `c` adds `beta * c` with those labels.

    `kernel` and `engine` name those to take, whichever the planner prefers. "geam" has one factor.
    """

    dtype: str
    spec: str
    sizes: str
    c: str | None = None
    result: str | None = None
    precision: str = "highest"
    kernel: str | None = None
    engine: str | None = None

    def __str__(self):
        return f"{self.dtype} {self.spec} {self.sizes}".replace(" ", "-")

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
            terms.append(Term((operand(self.c, dtype, 3),), operand("", accumulator, 4)))
        formula = Formula(tuple(terms), labels, dtype, accumulator, self.precision, "kernel")
        return orient(formula) if formula.is_product else formula

    def tiling(self, gpu=KNOWN_GPUS["sm_90"]):
        formula = self.formula().with_types()
        if self.kernel == "geam":
            return geam_tiling.best_tiling(formula, gpu)
        if self.kernel is None:
            return best_tiling(formula, gpu)[0]
        ranked = finalists(candidates(formula, gpu), gpu, count=60)
        # A GPU with slower f64 is offered no engine that widens.
        widens = self.engine == "double" and gpu.rates.double < gpu.rates.single
        engine = "fma" if widens else self.engine
        fitting = (each for each in ranked if engine in (None, each.engine.name))
        return next(each for each in fitting if each.block.kernel == self.kernel)

    def formulas(self):
        return [self.formula()]

    def launch(self, gpu=KNOWN_GPUS["sm_90"]):
        return Launch((self.tiling(gpu),))

    def check(self):
        formulas, gpu = self.formulas(), machine.describe("cuda").gpu

        def run(values):
            bound = list(map(Formula.with_values, formulas, values))
            return kernel.run_together(bound, self.launch(gpu), gpu)

        results = jax.jit(run)([[each.value for each in formula.operands] for formula in formulas])
        for result, formula in zip(results, formulas, strict=True):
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
        return [orient(gradients[nth]) for nth in leader_first(gradients)]

    def launch(self, gpu=KNOWN_GPUS["sm_90"]):
        return best_pair(*(formula.with_types() for formula in self.formulas()), gpu)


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
        value = oracle.widen(operand.value, integer)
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
    # One factor shared by the group, whose members are dealt out as rows or columns.
    Variant("float32", "mk,xkn,x->xmn", "x150 m24 n2 k20", c="xmn"),
    Variant("int16", "xkm,kn->xmn", "x70 m5 n31 k29"),
    Variant("float64", "mk,xkn->xmn", "x50 m60 n3 k400", kernel="deep"),
    # The deep kernel.
    Variant("float32", "xmk,xkn->xmn", "x150 m4 n4 k4100"),
    Variant("float64", "km,kn,->mn", "m8 n8 k20001", c="mn"),
    Variant("float32", "xmk,xkn->xmn", "x1 m75 n133 k610", kernel="deep", engine="double"),
    Variant("float32", "xmk,xkn->xmn", "x1 m70 n45 k611", precision="default"),
    Variant("bfloat16", "xmk,xkn->xmn", "x1 m73 n51 k1243", kernel="deep", engine="float"),
    Variant("int8", "xkm,xnk->xmn", "x1 m41 n35 k2301", kernel="deep", engine="limb"),
    Variant("int64", "mk,kn->mn", "m32 n32 k330", kernel="deep", engine="limb"),
    Variant("float32", "mkx,knx->mnx", "x24 m35 n20 k21", c="mnx", kernel="deep", engine="fma"),
    # Sums over the batch.
    Variant("float32", "xmn,xkn->mk", "x9001 m3 n3 k3"),
    Variant("complex64", "xmk,xmn,x->kn", "x301 m5 n4 k3"),
    Variant("float16", "xmn,xkn->mk", "x41 m32 n32 k32", kernel="deep", engine="float"),
    Variant("float32", "xymn,xykn->xmk", "x70 y3 m2 n3 k4"),
    Variant("float64", "xmn,kn->mk", "x50 m4 n3 k2"),
    # The kernel for geam.
    Variant("float32", "mn,->mn", "m300 n132", c="nm", kernel="geam"),
    Variant("complex64", "xnm,x->xmn", "x301 m3 n5", c="xmn", kernel="geam"),
    Variant("bfloat16", "xnm->xmn", "x2 m231 n150", c="n", kernel="geam"),
    Variant("int8", "mnx->xmn", "x70 m12 n20", c="nxm", kernel="geam"),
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
