"""Kernel functions that convert between float64 and decimal text exactly, in double-double arithmetic.

A double-double is the unevaluated sum of a float64 and its rounding error, and has 106 significant bits.
"""

from functools import cache

import numpy as np

from nntrain.dataset import Array
from nntrain.engine.language import Scalars, Strided, inline

ZERO, MINUS, PLUS, POINT, LOWER_E, UPPER_E = b"0-+.eE"

MIN_FORMATTED = 1e-250  # the table of powers, and the splitting of a power, would overflow for smaller values
MAX_FORMATTED = 1e10  # exclusive; Arrow writes larger values with an exponent
MIN_POSITIONAL_EXPONENT = -6  # as in Arrow
MAX_FORMATTED_BYTES = 29  # including those after the text that `format_float` overwrites
POWER_COUNT = 270

FRACTION_BITS = 52
IMPLICIT_BIT = 1 << FRACTION_BITS
EXPONENT_MASK = 0x7FF
EXPONENT_BIAS = 1023
MAX_EXACT_POWER = 22  # of ten, in float64
SATURATED_DIGITS = 9 * 10**18
SPLIT_FACTOR = 2.0**27 + 1
SCALED_DIGIT_COUNT = 17  # enough to identify any float64
MIN_LONGER_DIGITS = 10**SCALED_DIGIT_COUNT
INTERVAL_MARGIN = 1e-9  # in units of the last scaled digit; far above the error of double-double arithmetic
EIGHT_DIGITS = 10**8
ASCII_ZEROS = int.from_bytes(b"00000000")


@cache
def get_powers_of_ten() -> Array:
    """Return the (POWER_COUNT, 2) double-doubles 10^0, 10^1, ..."""
    powers = (10**exponent for exponent in range(POWER_COUNT))
    return np.array([(float(power), float(power - int(float(power)))) for power in powers])


@inline
def split_significand(x: float) -> tuple[float, float]:
    """Return two floats of at most 26 significant bits whose sum is `x`."""
    scaled = SPLIT_FACTOR * x
    high = scaled - (scaled - x)
    return high, x - high


@inline
def multiply_exactly(x: float, y: float) -> tuple[float, float]:
    """Return x * y as a double-double, by Dekker's algorithm."""
    x_high, x_low = split_significand(x)
    y_high, y_low = split_significand(y)
    product = x * y
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


@inline
def scan_digits(text: Scalars, index: int, digits: int) -> tuple[int, int]:
    """Append the digits at text[index:] to the integer `digits`, and return the index after them and the result.

    On overflow, the result is at least `SATURATED_DIGITS`.
    """
    while ZERO <= text[index] <= ZERO + 9:
        digits = min(digits, SATURATED_DIGITS // 10) * 10 + (text[index] - ZERO)
        index += 1
    return index, digits


@inline
def parse_float(text: Scalars, start: int, powers: Scalars) -> tuple[int, float]:
    """Return the index after the number at text[start:], and its correctly rounded value.

    The index is `start` if there is no number, or if its digits or its exponent exceed the supported range.
    """
    is_negative = text[start] == MINUS
    index, digits = scan_digits(text, start + is_negative, 0)
    if index == start + is_negative:
        return start, 0.0
    exponent = 0
    if text[index] == POINT:
        fraction_start = index + 1
        index, digits = scan_digits(text, fraction_start, digits)
        exponent = fraction_start - index
    if text[index] == LOWER_E or text[index] == UPPER_E:
        sign = text[index + 1]
        exponent_start = index + 1 + ((sign == MINUS) | (sign == PLUS))
        index, magnitude = scan_digits(text, exponent_start, 0)
        if index == exponent_start or magnitude > POWER_COUNT:
            return start, 0.0
        exponent += -magnitude if sign == MINUS else magnitude
    is_long = digits > 2 * IMPLICIT_BIT
    if digits >= SATURATED_DIGITS or abs(exponent) > MAX_EXACT_POWER or (is_long and exponent > 0):
        return start, 0.0
    rounded = float(digits)
    power = powers[abs(exponent), 0]
    value = rounded * power if exponent > 0 else rounded / power
    if is_long:
        product, error = multiply_exactly(value, power)
        value += (rounded - product - error + (digits - int(rounded))) / power
    return index, value * (1 - 2 * is_negative)


@inline
def divide_unsigned(dividend: int, divisor: int) -> int:
    """Return `dividend // divisor` for non-negative operands, without the correction for their signs."""
    return np.int64(np.uint64(dividend) // np.uint64(divisor))  # type: ignore[return-value]


@inline
def floor_offset(offset: float) -> int:
    """Return the floor of `offset`, which must exceed -64."""
    return int(offset + 64) - 64


@inline
def find_shortest_digits(magnitude: float, bits: int, powers: Scalars) -> tuple[int, int, int]:
    """Return the fewest decimal digits that round to `magnitude`, their count, and the exponent of the first one.

    Zeros pad the digits to `SCALED_DIGIT_COUNT`. `bits` is the binary representation of `magnitude`, with any sign.
    """
    binary_exponent = ((bits >> FRACTION_BITS) & EXPONENT_MASK) - EXPONENT_BIAS
    exponent = (binary_exponent * 78913) >> 18  # floor(binary_exponent * log10(2))
    shift = SCALED_DIGIT_COUNT - 1 - exponent
    scaled, offset = multiply_exactly(magnitude, powers[shift, 0])
    offset += magnitude * powers[shift, 1]
    significand = (bits & (IMPLICIT_BIT - 1)) | IMPLICIT_BIT
    upper_radius = scaled / (2 * significand)
    lower_radius = upper_radius / 2 if significand == IMPLICIT_BIT else upper_radius
    # The integers in (low, high], divided by 10^shift, round to `magnitude`.
    low = int(scaled) + floor_offset(offset - lower_radius + INTERVAL_MARGIN)
    high = int(scaled) + floor_offset(offset + upper_radius - INTERVAL_MARGIN)
    is_longer = high >= MIN_LONGER_DIGITS
    digit_count = SCALED_DIGIT_COUNT + is_longer
    digits = int(scaled) + floor_offset(offset)
    unit = 1
    while divide_unsigned(high, 10) > divide_unsigned(low, 10):
        low = divide_unsigned(low, 10)
        high = divide_unsigned(high, 10)
        digits = divide_unsigned(digits, 10)
        unit *= 10
        digit_count -= 1
    twice_remainder = 2 * (int(scaled) - digits * unit + offset)
    digits += (twice_remainder > unit) | ((twice_remainder == unit) & (digits & 1))  # ties to even
    digits = max(low + 1, min(digits, high)) * unit
    return divide_unsigned(digits, 10) if is_longer else digits, digit_count, exponent + is_longer


@inline
def encode_eight_digits(value: int) -> int:
    """Return the little-endian word of the 8 ASCII digits of `value`. Each step divides all fields of the word."""
    high = divide_unsigned(value, 10_000)
    word = high | (value - 10_000 * high) << 32
    hundreds = (word * 10486 >> 20) & 0x0000007F0000007F
    word = hundreds | (word - 100 * hundreds) << 16
    tens = (word * 103 >> 10) & 0x000F000F000F000F
    return tens | (word - 10 * tens) << 8 | ASCII_ZEROS


@inline
def write_digits(digits: int, out: Scalars, out_words: Strided, start: int) -> None:
    """Write the `SCALED_DIGIT_COUNT` decimal digits of `digits` to out[start:]."""
    high = divide_unsigned(digits, EIGHT_DIGITS)
    first = divide_unsigned(high, EIGHT_DIGITS)
    out[start] = ZERO + first
    out_words[start + 1] = encode_eight_digits(high - first * EIGHT_DIGITS)
    out_words[start + 9] = encode_eight_digits(digits - high * EIGHT_DIGITS)


@inline
def format_float(value: float, bits: int, powers: Scalars, out: Scalars, out_words: Strided, start: int) -> int:
    """Write the shortest text of `value` to out[start:] in Arrow's notation, and return the index after it.

    `value`, whose binary representation is `bits`, is 0 or has a magnitude from `MIN_FORMATTED` to `MAX_FORMATTED`.
    out_words[i] is the int64 view of out[i : i + 8].
    """
    out[start] = MINUS
    start += bits < 0
    out_words[start] = ASCII_ZEROS
    if value == 0:
        return start + 1
    digits, digit_count, exponent = find_shortest_digits(abs(value), bits, powers)
    if MIN_POSITIONAL_EXPONENT <= exponent < 0:
        out[start + 1] = POINT
        write_digits(digits, out, out_words, start + 1 - exponent)
        return start + 1 - exponent + digit_count
    integer_count = max(exponent, 0) + 1
    write_digits(digits, out, out_words, start + 1)
    for index in range(start, start + integer_count):
        out[index] = out[index + 1]
    out[start + integer_count] = POINT
    stop = start + (digit_count + 1 if digit_count > integer_count else integer_count)
    if exponent >= 0:
        return stop
    out[stop] = LOWER_E
    out[stop + 1] = MINUS
    exponent_length = 1 + (exponent <= -10) + (exponent <= -100)
    out_words[stop + 2] = encode_eight_digits(-exponent) >> 8 * (8 - exponent_length)
    return stop + 2 + exponent_length
