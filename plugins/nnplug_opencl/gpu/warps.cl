// What the 32 work items of a warp do together, each instruction beside its portable form. Those
// forms trade values through `exchange`, two quads for each work item, so that the whole work group
// must reach them together. Lane (g, t) is lane 4 * g + t, as for the products of instructions.cl.

#define WARPS_ARE_FREE (PTX_LEVEL >= 80)  // to go their own ways
#if WARPS_ARE_FREE
#define WARP_UNROLL UNROLL
#else
#define WARP_UNROLL _Pragma("unroll 1")  // Compilers for CPUs copy much code for each barrier.
#endif

// The value of the lane whose number differs in these bits.
FUNCTION float from_other_lane(float value, const uint bits, local uint4 *exchange) {
#if PTX_LEVEL >= 80
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+f"(value) : "r"(bits));
    return value;
#else
    barrier(CLK_LOCAL_MEM_FENCE);
    exchange[get_local_id(0) * 2].x = as_uint(value);
    barrier(CLK_LOCAL_MEM_FENCE);
    return as_float(exchange[(get_local_id(0) ^ bits) * 2].x);
#endif
}

// Four matrices of 8 lines, each line a quad and `pitch` quads from the next. The second and the
// fourth lie `odd` quads beyond the one before, and the last two `late` beyond the first two.
#define MATRIX(m) (first + (m) % 2 * odd + (m) / 2 * late)
#define LOAD_MATRICES(form)                                                              \
    const uint lane = get_local_id(0) % 32;                                              \
    uint a, b, c, d;                                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)                                    \
                 : "r"((uint)(size_t)(MATRIX(lane / 8) + lane % 8 * pitch)) : "memory"); \
    return (uint4)(a, b, c, d);

// Lane (g, t) gets word t of each matrix's line g.
FUNCTION uint4 load_matrices(local const uint4 *first, uint pitch, uint odd, uint late) {
#if PTX_LEVEL >= 80
    LOAD_MATRICES("")
#else
    const uint g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    uint words[4];
    for (int m = 0; m < 4; m++) words[m] = ((local const uint *)(MATRIX(m) + g * pitch))[t];
    return vload4(0, words);
#endif
}

// Lane (g, t) gets half g of each matrix's lines 2t and 2t + 1.
FUNCTION uint4 load_transposed(local const uint4 *first, uint pitch, uint odd, uint late) {
#if PTX_LEVEL >= 80
    LOAD_MATRICES(".trans")
#else
    const uint g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    ushort halves[8];
    for (int n = 0; n < 8; n++)
        halves[n] = ((local const ushort *)(MATRIX(n / 2) + (2 * t + n % 2) * pitch))[g];
    return as_uint4(vload8(0, halves));
#endif
}
#undef MATRIX
#undef LOAD_MATRICES

// The warp product of halves, or of floats to nearly their full precision, as in tensor_core.cl.
FUNCTION float4 multiply_in_warp(uint4 a, uint2 b, float4 c, bool halves, local uint4 *exchange) {
#if PTX_LEVEL >= 80
    if (halves) return half_warp_product(a, b, c);
    const uint4 a_rest = (uint4)(remainder_bits(a.x), remainder_bits(a.y),
                                 remainder_bits(a.z), remainder_bits(a.w));
    const uint2 b_rest = (uint2)(remainder_bits(b.x), remainder_bits(b.y));
    const float4 rest = tf32_warp_product(a_rest, b, tf32_warp_product(a, b_rest, 0));
    return c + tf32_warp_product(a, b, fmax(rest, -FLT_MAX));
#else
    const uint item = get_local_id(0), first = item / 32 * 32;
    barrier(CLK_LOCAL_MEM_FENCE);
    exchange[item * 2] = a;
    exchange[item * 2 + 1] = (uint4)(b, b);
    barrier(CLK_LOCAL_MEM_FENCE);
    float sums[4] = {c.x, c.y, c.z, c.w};
    for (int n = 0; n < 32; n++) {
        const uint sum = n % 4, t = n / 4 % 4, late = n / 16;
        const uint row = item / 4 * 4 + t, column = first + (item % 4 * 2 + sum % 2) * 4 + t;
        const uint x = ((local const uint *)(exchange + row * 2))[late * 2 + sum / 2];
        const uint y = ((local const uint *)(exchange + column * 2 + 1))[late];
        sums[sum] += halves ? add_half_products(x, y, 0) : as_float(x) * as_float(y);
    }
    return vload4(0, sums);
#endif
}

FUNCTION float power_of_two(float x) {
#if PTX_LEVEL
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2(x);
#endif
}
