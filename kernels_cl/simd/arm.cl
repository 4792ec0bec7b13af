// Opens the Arm sets' programs, with the instructions that OpenCL C has no word for.
// A NEON register holds four floats, so a vector of LANES takes two.
//
// PoCL may compile for a generic or misjudged CPU, so an optional instruction names its own architecture.
// Older LLVMs ignore an `.arch` that adds no extension, and do not know these as extensions: hence `+crc`.

#ifndef __aarch64__
#error "these kernels need a 64-bit Arm system"
#endif

#define TILE_QUARTETS (TILE / 4)  // a quartet is four outputs, the floats of one register

// Debian's PoCL for Arm does not inline its library, so each `fma` would be a call that spills the registers.
float4 fma_intrinsic(float4, float4, float4) __asm__("llvm.fma.v4f32");
#define OVERLOADED INLINE __attribute__((overloadable))
OVERLOADED float inline_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
OVERLOADED float4 inline_fma(float4 a, float4 b, float4 c) { return fma_intrinsic(a, b, c); }
OVERLOADED float8 inline_fma(float8 a, float8 b, float8 c) {
    return (float8)(fma_intrinsic(a.lo, b.lo, c.lo), fma_intrinsic(a.hi, b.hi, c.hi));
}
#undef fma
#define fma inline_fma

// Blocks are aligned only to their ints.
typedef uint4 unaligned_uint4 __attribute__((aligned(4)));

// Each lane gains the dot product of its four weights with quad `quad` of the inputs. All bytes are signed.
INLINE int4 add_dot_products(int4 sums, uint4 weights, uint4 inputs, const int quad) {
    __asm__(".arch armv8.4-a+crc\n sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(weights), "w"(inputs), "i"(quad));
    return sums;
}

// Two rows of eight inputs times two columns of eight weights. The sums are row 0's two, then row 1's.
INLINE int4 add_matrix_product(int4 sums, uint4 inputs, uint4 weights) {
    __asm__(".arch armv8.6-a+crc\n smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(inputs), "w"(weights));
    return sums;
}

INLINE uint4 look_up(uint4 table, uint4 nibbles) {
    uint4 found;
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(found) : "w"(table), "w"(nibbles));
    return found;
}

INLINE uint4 nibbles_of(uint4 bytes, const int high) {
    return as_uint4(high ? as_uchar16(bytes) >> (uchar)4 : as_uchar16(bytes) & (uchar)15);
}

// Integer sums start from the bits of ROUNDER, so that a subtraction makes them floats.
// A Neoverse subtracts four times as fast as it converts.
#define SUM_START as_int(ROUNDER)
INLINE float4 sum_as_floats(int4 sums) { return as_float4(sums) - ROUNDER; }

INLINE float4 load_four_halves(global const ushort *from) {
    float4 result;
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(*(global const ushort4 *)from));
    return result;
}

INLINE float8 load_halves(global const ushort *from) {
    return (float8)(load_four_halves(from), load_four_halves(from + 4));
}

// `yield` does nothing on most cores, and `isb` rests one for some nanoseconds.
INLINE void pause_core() { __asm__ volatile("isb"); }

INLINE ulong clock_ticks() {
    ulong ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
}

INLINE ulong ticks_a_ms() {
    ulong a_second;
    __asm__("mrs %0, cntfrq_el0" : "=r"(a_second));
    return a_second / 1000;
}
