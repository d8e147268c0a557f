"""Products with ragged or looked-up rows, on the kernels and engines of product/."""
