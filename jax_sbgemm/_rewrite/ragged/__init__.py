"""Gives ragged dots, and products with a gather or a scatter, to the ragged kernels."""
