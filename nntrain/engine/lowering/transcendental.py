"""Lowering of vectorized exp, log and sine: range reduction, then a series truncated at the dtype's precision."""

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from nntrain.engine import language
from nntrain.engine.host import LANES
from nntrain.engine.lowering.numba_types import VectorType
from nntrain.engine.lowering.registry import CallSite, get_first_vector_type, register_operation

# The Cody-Waite split of ln 2. The high part has few significant bits, so its integer multiples are exact.
LN2_HIGH = 0.693359375
LN2_LOW = -2.1219444005469058e-4

type Operand = ir.Value | float


class FloatBuilder:
    """An IR builder for the floating-point vector type of a call's argument. Python numbers become constant vectors."""

    def __init__(self, site: CallSite) -> None:
        self.builder = site.builder
        self.float_type = site.arguments[0].type
        self.finfo = np.finfo(site.result_type.dtype.name)
        self.is_double = self.finfo.bits == 64
        self.integer_type = ir.VectorType(ir.IntType(self.finfo.bits), LANES)
        # Adding this constant rounds to the nearest integer, and leaves that integer in the low mantissa bits.
        self.rounding_shift = 1.5 * 2.0**self.finfo.nmant

    def to_vector(self, x: Operand) -> ir.Value:
        return x if isinstance(x, ir.Value) else ir.Constant(self.float_type, [float(x)] * LANES)

    def to_integer_vector(self, value: int) -> ir.Value:
        return ir.Constant(self.integer_type, [value] * LANES)

    def to_bits(self, x: Operand) -> ir.Value:
        return self.builder.bitcast(self.to_vector(x), self.integer_type)

    def from_bits(self, bits: ir.Value) -> ir.Value:
        return self.builder.bitcast(bits, self.float_type)

    def add(self, x: Operand, y: Operand) -> ir.Value:
        return self.builder.fadd(self.to_vector(x), self.to_vector(y), flags=("contract",))

    def multiply(self, x: Operand, y: Operand) -> ir.Value:
        return self.builder.fmul(self.to_vector(x), self.to_vector(y), flags=("contract",))

    def clamp(self, x: ir.Value, low: float, high: float) -> ir.Value:
        """Limit `x` to [low, high]. A NaN propagates."""
        builder = self.builder
        low_vector, high_vector = self.to_vector(low), self.to_vector(high)
        clamped_below = builder.select(builder.fcmp_ordered("<", x, low_vector), low_vector, x)
        return builder.select(builder.fcmp_ordered(">", x, high_vector), high_vector, clamped_below)

    def evaluate_polynomial(self, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
        """Evaluate sum(coefficients[k] * x^k) by Horner's method."""
        value = self.to_vector(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            value = self.add(self.multiply(value, x), coefficient)
        return value


def _decompose_exp(ops: FloatBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return 2^n and e^r - 1, where x = n ln 2 + r. At the lower limit of `x`, the biased exponent and 2^n are 0."""
    bias = ops.finfo.maxexp - 1
    x = ops.clamp(x, -bias * math.log(2), (bias - 1) * math.log(2))
    shifted = ops.add(ops.multiply(x, 1 / math.log(2)), ops.rounding_shift)
    n = ops.add(shifted, -ops.rounding_shift)
    r = ops.add(ops.multiply(n, -LN2_LOW), ops.add(ops.multiply(n, -LN2_HIGH), x))
    biased_exponent = ops.builder.add(ops.to_bits(shifted), ops.to_integer_vector(bias))
    power_of_two = ops.from_bits(ops.builder.shl(biased_exponent, ops.to_integer_vector(ops.finfo.nmant)))
    term_count = 13 if ops.is_double else 7
    coefficients = [1 / math.factorial(k + 1) for k in range(term_count)]
    return power_of_two, ops.multiply(r, ops.evaluate_polynomial(r, coefficients))


@register_operation(language.exp, get_first_vector_type, (VectorType,))
def _emit_exp(site: CallSite) -> ir.Value:
    ops = FloatBuilder(site)
    power_of_two, reduced_expm1 = _decompose_exp(ops, site.arguments[0])
    return ops.add(ops.multiply(power_of_two, reduced_expm1), power_of_two)


@register_operation(language.expm1, get_first_vector_type, (VectorType,))
def _emit_expm1(site: CallSite) -> ir.Value:
    ops = FloatBuilder(site)
    power_of_two, reduced_expm1 = _decompose_exp(ops, site.arguments[0])
    return ops.add(ops.multiply(power_of_two, reduced_expm1), ops.add(power_of_two, -1))


@register_operation(language.log, get_first_vector_type, (VectorType,))
def _emit_log(site: CallSite) -> ir.Value:
    """Emit log x = n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and the mantissa m is in [1/sqrt 2, sqrt 2)."""
    ops = FloatBuilder(site)
    builder = site.builder
    (x,) = site.arguments
    mantissa_bit_count = ops.to_integer_vector(ops.finfo.nmant)
    exponent = builder.ashr(builder.sub(ops.to_bits(x), ops.to_bits(math.sqrt(0.5))), mantissa_bit_count)
    mantissa = ops.from_bits(builder.sub(ops.to_bits(x), builder.shl(exponent, mantissa_bit_count)))
    ratio = builder.fdiv(ops.add(mantissa, -1), ops.add(mantissa, 1))
    term_count = 11 if ops.is_double else 5
    coefficients = [2 / (2 * k + 1) for k in range(term_count)]
    log_mantissa = ops.multiply(ratio, ops.evaluate_polynomial(ops.multiply(ratio, ratio), coefficients))
    zero_or_nan = builder.fsub(x, x)  # The bits of a NaN or an infinity would otherwise produce a finite result.
    return ops.add(ops.add(ops.multiply(builder.sitofp(exponent, x.type), math.log(2)), log_mantissa), zero_or_nan)


@register_operation(language.sin_turns, get_first_vector_type, (VectorType,))
def _emit_sin_turns(site: CallSite) -> ir.Value:
    """Emit sin(2 pi turns) = (-1)^n sin(2 pi (turns - n / 2)), where n = round(2 turns)."""
    ops = FloatBuilder(site)
    builder = site.builder
    (turns,) = site.arguments
    shifted = ops.add(ops.multiply(turns, 2), ops.rounding_shift)
    n = ops.add(shifted, -ops.rounding_shift)
    angle = ops.multiply(ops.add(ops.multiply(n, -0.5), turns), 2 * math.pi)
    term_count = 11 if ops.is_double else 6
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(term_count)]
    reduced_sine = ops.multiply(angle, ops.evaluate_polynomial(ops.multiply(angle, angle), coefficients))
    sign_bit = builder.shl(ops.to_bits(shifted), ops.to_integer_vector(ops.finfo.bits - 1))
    return ops.from_bits(builder.xor(ops.to_bits(reduced_sine), sign_bit))
