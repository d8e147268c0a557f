"""Times eigh, SVD and QR under `accelerate`, beside stock JAX and torch, which it needs.

The peers are so slow that they get fewer matrices, and their times are scaled to our batch.

python benchmarks/decompositions.py > decompositions.csv
python benchmarks/decompositions.py svd:f32:60x3 graded-eigh:c64:8
"""

import argparse
import csv
import functools
import os
import sys
import warnings
from multiprocessing.pool import ThreadPool

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import torch
from small_expressions import DISTINCT_PROBLEMS, MOVED_BYTES, adjoint

import jax_sbgemm as sb
from jax_sbgemm._api.timing import Timed, time_in_turns
from jax_sbgemm._ir.dtypes import SHORT_NAMES

STANDARD = [
    *(f"{name}:f32:{n}" for name in ("eigh", "svd", "qr") for n in (3, 8, 16, 32)),
    *("eigh:f64:3", "eigh:c64:8", "graded-eigh:f32:16", "svd:f64:3", "svd:f32:60x3", "qr:f64:8"),
]
# How to call each, and how to put a matrix together again.
METHODS = {
    "eigh": ({}, lambda w, v: v * w[:, None] @ adjoint(v)),
    "svd": ({"full_matrices": False}, lambda u, s, vt: u * s[:, None] @ vt),
    "qr": ({}, np.matmul),
}
# Torch's eigh fails from about twice its batch. The last is for a peer that takes matrices in turn.
STOCKS_BATCH, TORCHS_BATCH, UNBATCHED = 1 << 16, 1 << 14, 32
TOLERANCE = 200  # In eps of the largest entry.


class Case:
    def __init__(self, name):
        kind, short, sides = name.split(":")
        self.name, self.method = name, kind.removeprefix("graded-")
        m, n = (int(each) for each in (sides.split("x") * 2)[:2])
        dtype = np.dtype(next(long for long, each in SHORT_NAMES.items() if each == short))
        x = np.random.default_rng(0).normal(size=(DISTINCT_PROBLEMS, m, n, 2)) @ [1, 1j]
        x = x if dtype.kind == "c" else x.real
        x = x * np.geomspace(1, 0.01 if kind != self.method else 1, n)
        self.distinct = (adjoint(x) @ x if self.method == "eigh" else x).astype(dtype)
        f = functools.partial(getattr(jnp.linalg, self.method), **METHODS[self.method][0])
        arrays = jax.tree.leaves([one := self.distinct[0], jax.eval_shape(f, one)])
        self.nbytes = sum(each.size * each.dtype.itemsize for each in arrays)
        is_long = self.method == "svd" and max(m, n) > 32
        self.batches = {
            "accelerate": (batch := MOVED_BYTES // self.nbytes),
            "stock": UNBATCHED if is_long else min(batch, STOCKS_BATCH),
            "torch": UNBATCHED if is_long or self.method == "qr" else min(batch, TORCHS_BATCH),
        }
        self.compiled = {
            x: jax.jit(g).lower(jax.ShapeDtypeStruct((self.batches[x], m, n), dtype)).compile()
            for x, g in (("accelerate", sb.accelerate(f)), ("stock", f))
        }

    def measure(self, add):
        options, product = METHODS[self.method]
        a = jnp.asarray(self.distinct)[np.arange(self.batches["accelerate"]) % DISTINCT_PROBLEMS]
        calls = {
            x: Timed(functools.partial(f, a[: self.batches[x]])) for x, f in self.compiled.items()
        }
        own = torch.from_dlpack(a[: self.batches["torch"]].block_until_ready())
        call = functools.partial(getattr(torch.linalg, self.method), own, **options)
        calls["torch"] = Timed(call, lambda _: torch.cuda.synchronize())
        factors = (np.asarray(x[:DISTINCT_PROBLEMS], complex) for x in calls["accelerate"].call())
        error = abs(product(*factors) - self.distinct).max() / abs(self.distinct).max()
        seconds = time_in_turns({"floor": add} | calls)
        floor = seconds["floor"] * self.nbytes / (3 * MOVED_BYTES)
        floors = (round(seconds[x] / count / floor, 2) for x, count in self.batches.items())
        return self.name, *floors, error < TOLERANCE * np.finfo(a.dtype).eps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=STANDARD, help="each METHOD:DTYPE:SIZE")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("error", module="jax_sbgemm")  # A lost kernel must not be timed.
    with ThreadPool() as pool:
        chosen = pool.map(Case, options.names, 1)
    terms = jax.random.normal(jax.random.key(0), (2, MOVED_BYTES // 4), "float32")
    add = Timed(functools.partial(jax.jit(jnp.add), *terms))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["case", "accelerate", "stock", "torch", "right"])
    for each in chosen:
        writer.writerow(each.measure(add))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
