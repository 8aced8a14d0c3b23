"""Stateless, counter-based random numbers: each value is a hash of a per-example key and a counter."""

from nntrain.engine.language import Vector, Vectors, cast_like, inline, log, sin_turns, sqrt

GOLDEN_RATIO_32 = 0x9E3779B9  # 2^32 / golden ratio. As a multiplier, it maps consecutive counters to distant values.


@inline
def hash32(bits: Vector) -> Vector:
    """Hash each 32-bit lane of `bits` with Chris Wellons's lowbias32."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@inline
def sample_uniform(like: Vectors, keys: Vector, counter: int) -> Vector:
    """Sample uniformly from the open interval (0, 1) in the dtype of `like`. Values are independent of dtype."""
    return (cast_like(like, hash32(keys + counter * GOLDEN_RATIO_32) >> 9) + 0.5) * 2.0**-23


@inline
def sample_normal(like: Vectors, keys: Vector, counter: int) -> Vector:
    """Sample a standard normal by the Box-Muller transform of the uniforms at `2 * counter` and `2 * counter + 1`."""
    radius = sqrt(-2 * log(sample_uniform(like, keys, 2 * counter)))
    return radius * sin_turns(sample_uniform(like, keys, 2 * counter + 1))
