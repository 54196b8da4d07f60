// The functions that every kernel may call.
//
// A CPU compiler vectorises a loop only if it sees through every call in it. So the common
// functions are written out here, without branches, where a GPU uses its built-in ones.

#define FUNCTION static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define LOCAL_MEMORY(quads) local float4 local_memory[quads] __attribute__((aligned(128)))
#define JOIN(a, b) a##b

#if defined(__clang__) && defined(__x86_64__) && !defined(PORTABLE)
#define INLINE_MATH 1
#define PRAGMA(text) _Pragma(#text)
// The loop that follows carries nothing between iterations but reductions.
#define VECTORIZE(width) \
    PRAGMA(clang loop vectorize(assume_safety) vectorize_width(width) interleave_count(1) \
           unroll(disable))
#define NO_UNROLL _Pragma("clang loop unroll(disable) vectorize(disable)")
#define PREFETCH(address) __builtin_prefetch((const void *)(ulong)(address), 0, 2)
#define CONVERT(type, vector) __builtin_convertvector(vector, type)
#define REINTERPRET(type, vector) __builtin_astype(vector, type)
#define FABS __builtin_fabsf
#define COPYSIGN __builtin_copysignf
#define SQRT __builtin_sqrtf
#define FLOOR __builtin_floorf
#define CEIL __builtin_ceilf
#define RINT __builtin_rintf
#else
#define INLINE_MATH 0
#define VECTORIZE(width)
#define NO_UNROLL
#define PREFETCH(address)
#define CONVERT(type, vector) JOIN(convert_, type)(vector)
#define REINTERPRET(type, vector) JOIN(as_, type)(vector)
#define FABS fabs
#define COPYSIGN copysign
#define SQRT sqrt
#define FLOOR floor
#define CEIL ceil
#define RINT rint
#endif

// A half is stored as its bits, and all arithmetic on it is a float's.
#if INLINE_MATH && defined(__F16C__)
#define LOAD_HALF(pointer) __builtin_load_halff(pointer)
#define STORE_HALF(value, pointer) __builtin_store_halff(value, pointer)
#else
#define LOAD_HALF(pointer) vload_half(0, pointer)
#define STORE_HALF(value, pointer) vstore_half(value, 0, pointer)
#endif
FUNCTION float half_value(ushort bits) { return LOAD_HALF((const half *)&bits); }
FUNCTION ushort half_bits(float value) {
    ushort bits;
    STORE_HALF(value, (half *)&bits);
    return bits;
}

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// A value of this type in global memory, at any address.
#define UNALIGNED(type, address) \
    (((global struct __attribute__((packed)) { type value; } *)(address))->value)

#define SUM_LANES(lanes, vector) JOIN(SUM_OF_, lanes)(vector)
#define SUM_OF_2(v) ((v).lo + (v).hi)
#define SUM_OF_4(v) SUM_OF_2((v).lo + (v).hi)
#define SUM_OF_8(v) SUM_OF_4((v).lo + (v).hi)
#define SUM_OF_16(v) SUM_OF_8((v).lo + (v).hi)

FUNCTION int bits_of(float x) { union { float f; int i; } u; u.f = x; return u.i; }
FUNCTION float float_of(int x) { union { float f; int i; } u; u.i = x; return u.f; }

// Maps a float's bits to an integer of the same order, and back. Integer maxima vectorise.
FUNCTION int ordered(int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }
FUNCTION int order_key(float x, int if_nan) { return x == x ? ordered(bits_of(x)) : if_nan; }

// These let a NaN through, as numpy does.
FUNCTION float at_least(float x, float low) { return low > x ? low : x; }
FUNCTION float at_most(float x, float high) { return high < x ? high : x; }
FUNCTION float clip(float x, float low, float high) { return at_most(at_least(x, low), high); }
FUNCTION float maximum(float a, float b) { return ((a > b) | (a != a)) ? a : b; }
FUNCTION float minimum(float a, float b) { return ((a < b) | (a != a)) ? a : b; }

// This one does not, so that its result can be converted to an integer.
FUNCTION float bound(float x, float low, float high) {
    x = x > low ? x : low;
    return x < high ? x : high;
}
FUNCTION float nan_to_zero(float x) { return x == x ? x : 0.0f; }

// C leaves the conversion of a NaN, or of a float beyond the type's range, undefined. These give
// the lowest signed integer, as x86 does. Casts to narrower types then wrap around.
FUNCTION int truncate_to_int(float x) { return (int)(FABS(x) < 0x1p31f ? x : -0x1p31f); }
FUNCTION long truncate_to_long(float x) { return (long)(FABS(x) < 0x1p63f ? x : -0x1p63f); }
FUNCTION ulong truncate_to_ulong(float x) {
    return x >= 0x1p63f ? truncate_to_long(x - 0x1p63f) ^ (1UL << 63) : truncate_to_long(x);
}

// The sum of two integers as a float. Only integers of the same sign can overflow when added.
#define SUM_AS_FLOAT(a, b) (((a) ^ (b)) < 0 ? (float)((a) + (b)) : (float)(a) + (float)(b))

#ifdef INEXACT_DIVISION
// The device's own quotient may be 2.5 ulp off, which a floor or a rounding turns into a whole
// step. One correction comes within an ulp, and exact remainders then choose between neighbours.
// Working on the mantissas keeps those remainders from underflowing.
FUNCTION float quotient(float a, float b) {
    if (!isfinite(a) || !isfinite(b) || a == 0.0f || b == 0.0f) return a / b;
    int a_exponent, b_exponent;
    const float top = frexp(fabs(a), &a_exponent), bottom = frexp(fabs(b), &b_exponent);
    float best = top / bottom;
    best += fma(-best, bottom, top) / bottom;
    const float rest = fma(-best, bottom, top);
    const float next = float_of(bits_of(best) + (rest > 0.0f ? 1 : -1));
    if (fabs(fma(-next, bottom, top)) < fabs(rest)) best = next;
    return ldexp((a < 0.0f) != (b < 0.0f) ? -best : best, a_exponent - b_exponent);
}
#else
FUNCTION float quotient(float a, float b) { return a / b; }
#endif

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits. Both need |x| < 2^22.
#define ROUNDER 12582912.0f
FUNCTION int round_to_even(float x) { return bits_of(x + ROUNDER) - bits_of(ROUNDER); }
FUNCTION int round_away(float x) { return (int)(x + COPYSIGN(0.49999997f, x)); }

#if INLINE_MATH
// exp(x) = 2^n exp(r), with |r| <= log(2) / 2 and exp(r) by its Taylor series. Results near the
// subnormal range are 0, as some processors take a hundred times longer to make those.
FUNCTION float exponential(float x) {
    const float bounded = clip(x, -86.5f, 89.0f);
    const float shifted = bounded * 1.44269504f + ROUNDER;
    const float n = shifted - ROUNDER;
    const float r = (bounded - n * 0.693359375f) + n * 2.12194440e-4f;
    float series = 1.0f / 5040;
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    // Half of 2^n, which unlike 2^128 is a float.
    const float power = float_of((uint)(bits_of(shifted) - bits_of(ROUNDER) + 126) << 23);
    return x < -86.5f ? 0.0f : (series + series) * power;
}

FUNCTION float hyperbolic_tangent(float x) {
    const float square = x * x;
    float series = 62.0f / 2835;
    series = series * square - 17.0f / 315;
    series = series * square + 2.0f / 15;
    series = series * square - 1.0f / 3;
    const float distant = 1.0f - 2.0f / (exponential(2.0f * FABS(x)) + 1.0f);
    return square < 0.0625f ? x + x * square * series : COPYSIGN(distant, x);
}
#else
FUNCTION float exponential(float x) { return exp(x); }
FUNCTION float hyperbolic_tangent(float x) { return tanh(x); }
#endif

// NVIDIA's native functions are within 2 ulp, and take one instruction where others take ten.
#if defined(__NV_CL_C_VERSION) && !defined(PORTABLE)
#define RECIPROCAL(x) native_recip(x)
#define GAUSSIAN(x) native_exp2((x) * (x) * -1.44269504f)
#else
#define RECIPROCAL(x) (1.0f / (x))
#define GAUSSIAN(x) exponential(-(x) * (x))
#endif

// 1 - erf(|x|), within 1.5e-7: Abramowitz and Stegun, 7.1.26.
FUNCTION float error_tail(float x) {
    const float t = RECIPROCAL(1.0f + 0.3275911f * FABS(x));
    float series = 1.061405429f;
    series = series * t - 1.453152027f;
    series = series * t + 1.421413741f;
    series = series * t - 0.284496736f;
    series = series * t + 0.254829592f;
    return series * t * GAUSSIAN(x);
}

FUNCTION float gelu(float x) {
    const float tail = 0.5f * error_tail(x * 0.707106781f);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

#if INLINE_MATH
FUNCTION float error_function(float x) {
    const float square = x * x;
    float series = -1.0f / 1320;
    series = series * square + 1.0f / 216;
    series = series * square - 1.0f / 42;
    series = series * square + 1.0f / 10;
    series = series * square - 1.0f / 3;
    series = series * square + 1.0f;
    return square < 0.25f ? 1.12837917f * x * series : COPYSIGN(1.0f - error_tail(x), x);
}
#else
FUNCTION float error_function(float x) { return erf(x); }
#endif

FUNCTION float sigmoid(float x) { return RECIPROCAL(1.0f + exponential(-x)); }
FUNCTION float leaky_relu(float x, float slope) { return x > 0.0f ? x : x * slope; }
FUNCTION float elu(float x, float alpha) { return x > 0.0f ? x : alpha * expm1(x); }
FUNCTION float hard_swish(float x) { return x * clip(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6); }
FUNCTION float gelu_tanh(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
FUNCTION float softplus(float x) { return at_least(x, 0.0f) + log1p(exponential(-FABS(x))); }
FUNCTION float signum(float x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x; }
FUNCTION float squared(float x) { return x * x; }
FUNCTION float blend(float a, float b, float t) { return t == 0.0f ? a : a * (1.0f - t) + b * t; }

// The floor of the exact quotient. Where rounding reached a whole number, the remainder shows it.
FUNCTION float floor_div(float a, float b) {
    const float rounded = quotient(a, b), whole = FLOOR(rounded), rest = fma(-whole, b, a);
    return whole == rounded && (b > 0.0f ? rest < 0.0f : rest > 0.0f) ? whole - 1.0f : whole;
}

FUNCTION float floor_mod(float a, float b) {
    const float rest = fmod(a, b);
    return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

// Integers wrap around and dividing by 0 gives 0, where C would trap. Callers narrow the results.
FUNCTION long signed_div(long a, long b) { return b == 0 ? 0 : b == -1 ? -(ulong)a : a / b; }
FUNCTION long signed_floor_mod(long a, long b) {
    const long rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
FUNCTION long signed_floor_div(long a, long b) {
    return signed_div(a, b) - (signed_floor_mod(a, b) != 0 && (a < 0) != (b < 0));
}
FUNCTION ulong unsigned_div(ulong a, ulong b) { return b == 0 ? 0 : a / b; }
FUNCTION ulong unsigned_floor_div(ulong a, ulong b) { return unsigned_div(a, b); }
FUNCTION ulong unsigned_floor_mod(ulong a, ulong b) { return b == 0 ? 0 : a % b; }
FUNCTION ulong unsigned_power(ulong base, ulong exponent) {
    ulong result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}
FUNCTION long signed_power(long base, long exponent) {
    return exponent >= 0 || base == 1 || base == -1 ? unsigned_power(base, exponent) : 0;
}

// value * multiplier / 2^shift, with ties away from zero.
FUNCTION long rescale(int value, long multiplier, int shift) {
    const long product = value * multiplier;
    return (product + (1L << (shift - 1)) - (product < 0)) >> shift;
}
