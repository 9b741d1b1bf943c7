"""Whole-number arithmetic that Python lacks."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up. Unlike `math.ceil(a / b)`, it is exact for numbers of any size."""
    return -(-dividend // divisor)
