"""Integer arithmetic."""


def ceil_div(numerator: int, denominator: int) -> int:
    """Return `numerator / denominator`, rounded up."""
    return (numerator + denominator - 1) // denominator
