// The special instructions that the GPU kernels use, each beside its portable form.
// PTX_LEVEL is an NVIDIA device's compute capability times ten, or else 0.

#if PTX_LEVEL >= 80
// Copies to local memory that pass by the registers. They do nothing unless `wanted`, which takes
// no branch, and they write zeros unless `present`.
#define COPY_ASYNC(bytes, wanted, to, from, present)                                            \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0;"                                        \
                 "@p cp.async.ca.shared.global [%0], [%1], " #bytes ", %2; }"                   \
                 :: "r"((uint)(size_t)(to)), "l"((ulong)(from)), "r"((present) ? bytes : 0),    \
                    "r"((uint)(wanted)) : "memory")
#define COPY_WORD(wanted, to, from, present) COPY_ASYNC(4, wanted, to, from, present)
#define COPY_PAIR(wanted, to, from, present) COPY_ASYNC(8, wanted, to, from, present)
#define COPY_QUAD(wanted, to, from, present) COPY_ASYNC(16, wanted, to, from, present)
#define END_OF_STAGE asm volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_ALL_STAGES_BUT(count) asm volatile("cp.async.wait_group %0;" :: "n"(count) : "memory")
#else
#define COPY_WORD(wanted, to, from, present) if (wanted) *(to) = (present) ? *(from) : 0
#define COPY_PAIR(wanted, to, from, present) \
    if (wanted) vstore2((present) ? vload2(0, from) : 0, 0, to)
#define COPY_QUAD(wanted, to, from, present) if (wanted) *(to) = (present) ? LOAD_QUAD(from) : 0
#define END_OF_STAGE
#define AWAIT_ALL_STAGES_BUT(count)
#endif

// The quad at this address if it is `wanted`, with no branch, or else the old one.
FUNCTION uint4 reload(bool wanted, global const uint4 *from, uint4 old) {
#if PTX_LEVEL
    uint a = old.x, b = old.y, c = old.z, d = old.w;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
                 "@p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(a), "+r"(b), "+r"(c), "+r"(d) : "l"((ulong)from), "r"((uint)wanted));
    return (uint4)(a, b, c, d);
#else
    return wanted ? *from : old;
#endif
}

// The compiler puts off a read whose value is not needed soon, but never beyond this.
FUNCTION void start_reads(void) {
#if PTX_LEVEL >= 70
    asm volatile("bar.warp.sync 0xffffffff;" ::: "memory");
#endif
}

// Reads for data that is used once, which leave the first-level cache to the rest.
#if PTX_LEVEL >= 70
#define STREAM_WORDS_4(to, from)                                                       \
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"            \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"((ulong)(from)))
#define STREAM_WORDS_2(to, from)                                                       \
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"                    \
                 : "=r"(to[0]), "=r"(to[1]) : "l"((ulong)(from)))
#else
#define STREAM_WORDS_4(to, from) vstore4(*(global const uint4 *)(from), 0, to)
#define STREAM_WORDS_2(to, from) vstore2(*(global const uint2 *)(from), 0, to)
#endif

FUNCTION float sum_of_quad(float4 quad) { return quad.x + quad.y + (quad.z + quad.w); }

// The bits of `word` that are in the mask, and all those of `rest`.
FUNCTION uint masked_over(uint word, uint mask, uint rest) {
#if PTX_LEVEL >= 50
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(rest));
    return word;
#else
    return word & mask | rest;
#endif
}

// A word holds two halves.
FUNCTION float2 pair_values(uint word) {
    return (float2)(half_value(as_ushort2(word).x), half_value(as_ushort2(word).y));
}
FUNCTION float4 quad_values(ushort4 bits) {
    return (float4)(pair_values(as_uint2(bits).x), pair_values(as_uint2(bits).y));
}
FUNCTION uint pair_bits(float low, float high) {
#if PTX_LEVEL >= 80
    uint word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return as_uint((ushort2)(half_bits(low), half_bits(high)));
#endif
}
FUNCTION float add_half_products(uint a, uint b, float sum) {
    return sum + pair_values(a).x * pair_values(b).x + pair_values(a).y * pair_values(b).y;
}

// Adds the products of two words' bytes to a sum. The bytes are signed.
FUNCTION int add_byte_products(int a, int b, int sum) {
#if PTX_LEVEL >= 61
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#else
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + products.x + products.y + products.z + products.w;
#endif
}

// Rounds to 10 bits of mantissa, ties away from zero. Tensor cores would only truncate.
FUNCTION uint round_to_tf32(float x) {
#if PTX_LEVEL >= 80
    uint rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
    return rounded;
#else
    return isfinite(x) ? (as_uint(x) + 0x1000) & ~0x1fffu : as_uint(x);
#endif
}

// One warp adds the product of a 16 x 8 and an 8 x 8 matrix of words to a 16 x 8 one of floats. A
// word is one term in TF32, or two in halves. With g = lane / 4 and t = lane % 4, a lane holds
// a(g, t), a(g + 8, t), a(g, t + 4), a(g + 8, t + 4), then b(t, g) and b(t + 4, g), then c(g, 2t),
// c(g, 2t + 1), c(g + 8, 2t), c(g + 8, 2t + 1). Each kernel has its own portable form.
#if PTX_LEVEL >= 80
#define WARP_PRODUCT_FUNCTION(name, shape, type)                                            \
    FUNCTION float4 name(uint4 a, uint2 b, float4 c) {                                      \
        float c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w;                                       \
        asm volatile("mma.sync.aligned." #shape ".row.col.f32." #type "." #type ".f32 "     \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
                     : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                               \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));         \
        return (float4)(c0, c1, c2, c3);                                                    \
    }
WARP_PRODUCT_FUNCTION(tf32_warp_product, m16n8k8, tf32)
WARP_PRODUCT_FUNCTION(half_warp_product, m16n8k16, f16)
#endif

// A float is the sum of the part that a tensor core keeps, and a remainder. That of an infinity is
// a NaN.
#define TF32_BITS 0xffffe000u
FUNCTION uint remainder_bits(uint x) { return as_uint(as_float(x) - as_float(x & TF32_BITS)); }

// Element `index` of an array that starts on 16 bytes. Reads of one quad merge into one load.
FUNCTION float float_from_quad(global const float *array, uint index) {
    global const float4 *address = (global const float4 *)array + index / 4;
#if PTX_LEVEL
    float a, b, c, d;  // Left to itself, the compiler would narrow each load first.
    asm("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
        : "=f"(a), "=f"(b), "=f"(c), "=f"(d) : "l"((ulong)address));
#else
    const float a = (*address).x, b = (*address).y, c = (*address).z, d = (*address).w;
#endif
    return index % 4 == 0 ? a : index % 4 == 1 ? b : index % 4 == 2 ? c : d;
}
FUNCTION ushort ushort_from_quad(global const ushort *array, uint index) {
    global const ushort4 *address = (global const ushort4 *)array + index / 4;
#if PTX_LEVEL
    ushort a, b, c, d;
    asm("ld.global.v4.u16 {%0, %1, %2, %3}, [%4];"
        : "=h"(a), "=h"(b), "=h"(c), "=h"(d) : "l"((ulong)address));
#else
    const ushort a = (*address).x, b = (*address).y, c = (*address).z, d = (*address).w;
#endif
    return index % 4 == 0 ? a : index % 4 == 1 ? b : index % 4 == 2 ? c : d;
}
