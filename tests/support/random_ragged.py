"""Random ragged formulas, each on one of its better tilings. A seed and a number fix a case."""

import random
from dataclasses import dataclass

import oracle
from ragged_variants import RaggedVariant

from jax_sbgemm._kernels.product.search import finalists
from jax_sbgemm._routes import machine

SIDES = [1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 31, 32, 33, 64, 65, 100, 128, 200]
WGMMA_SIDES = [40, 72, 128, 136, 200, 256, 392]  # Aligned in f16, and large enough for its tiles.
ROW_COUNTS = [1, 2, 7, 33, 100, 257, 1000, 4099, 20_000]
GROUP_COUNTS = [1, 2, 3, 8, 33, 100, 1100]
MOST_MULTIPLIES = 300_000_000  # Of the reference, which multiplies every row with every group.


@dataclass
class Case:
    variant: RaggedVariant
    rank: int  # Of its tiling among the finalists.
    route = "kernel"

    def check(self):
        gpu = machine.describe("cuda").gpu
        self.variant.assert_right(self.variant.run(self.plan(gpu), gpu))

    def plan(self, gpu):
        """By wgmma if that can be, since the planner would seldom take it for so few rows."""
        plans = list(self.variant.plans(gpu))
        by_wgmma = [each for each in plans if each.layouts["A"].swizzled]
        return finalists(by_wgmma or plans, gpu, count=self.rank + 1)[-1]


def draw(seed, number, most_multiplies=MOST_MULTIPLIES):
    rng = random.Random(f"ragged {seed} {number}")
    suits_wgmma = rng.random() < 0.25
    sides = WGMMA_SIDES if suits_wgmma else SIDES
    while True:
        sizes = {label: rng.choice(sides) for label in "kn"} | {"c": rng.randint(2, 9), "v": 2}
        sizes |= {"#": rng.choice(ROW_COUNTS), "@": rng.choice(GROUP_COUNTS)}
        inner = rng.choice(["", "", "c"])
        work = sizes["k"] * sizes["n"] * sizes["#"] * sizes["@"] * (sizes["c"] if inner else 1)
        if work <= most_multiplies:
            break

    def shuffled(labels):
        return "".join(rng.sample(labels, len(labels)))

    of_k, of_n = ("#" + shuffled(label + inner) for label in "kn")
    # The rows' second array is a factor in the gradient, and else the result.
    arrays = [of_k, of_n, "@" + shuffled("kn")]
    arrays = arrays if (is_summed := rng.random() < 0.4) else [arrays[0], arrays[2], arrays[1]]
    looked_up, outer = "", ""
    if rng.random() < 0.4:
        looked_up = "".join(x for x in ("AB" if is_summed else "AD") if rng.random() < 0.7)
    elif rng.random() < 0.3:
        outer = rng.choice(["v", ""])
        having = rng.choice([(0, 1, 2), (0, 2), (1, 2), (2,) if outer else (0, 1)])
        arrays = ["v" * (nth in having) + each for nth, each in enumerate(arrays)]
    elif not is_summed and rng.random() < 0.3:
        arrays = [*map(shuffled, arrays)]

    dtype = rng.choice(
        ["float16", "bfloat16"] if suits_wgmma else [*oracle.FLOATS * 2, *oracle.INTEGERS]
    )
    spec = f"{arrays[0]},{arrays[1]},{outer}@->{arrays[2]}"
    text = " ".join(f"{label}{size}" for label, size in sizes.items())
    precision = "default" if dtype == "float32" and rng.random() < 0.3 else "highest"
    variant = RaggedVariant(dtype, spec, text, looked_up, precision=precision, seed=number)
    return Case(variant, rng.choice([0, 0, 3, 9, 20]))
