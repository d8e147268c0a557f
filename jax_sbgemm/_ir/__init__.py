"""What is computed, and on what. Pure: no JAX, no GPU."""

# ruff: noqa: F401
from jax_sbgemm._ir.device import Cpu, Device, Gpu, Processor
from jax_sbgemm._ir.formula import ArrayType, Formula, Operand, Term, unique, within, without
from jax_sbgemm._ir.integers import ceil_divide, floor_power_of_two, round_up
