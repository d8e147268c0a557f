"""Rounding of sizes."""


def ceil_divide(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_divide(x, multiple) * multiple


def floor_power_of_two(x: float) -> int:
    return 1 << max(int(x).bit_length() - 1, 0)
