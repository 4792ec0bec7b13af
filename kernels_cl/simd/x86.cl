// The x86 instructions that OpenCL C has no word for, each spelt in two ways.
//
// PoCL compiles straight to x86, and takes inline assembly. Intel's CPU runtime first compiles to SPIR, which
// has no x86 registers to name. But its back end is LLVM too, and a function whose symbol is the name of an
// LLVM intrinsic becomes that instruction.

#define ticks_a_ms() 3000000  // of the time-stamp counter, roughly

#if defined(X86) && !defined(__SPIR__)

#define DEFINE_INSTRUCTION(type, name, mnemonic)                         \
    INLINE type name(type a, type b) {                                   \
        type result;                                                     \
        __asm__(mnemonic " %2, %1, %0" : "=x"(result) : "x"(a), "x"(b)); \
        return result;                                                   \
    }
// As a built-in, it may take its indexes from memory.
typedef char bytes32 __attribute__((vector_size(32)));
INLINE uint8 shuffle_bytes(uint8 table, uint8 indexes) {
    return __builtin_astype(__builtin_ia32_pshufb256(__builtin_astype(table, bytes32), __builtin_astype(indexes, bytes32)), uint8);
}
DEFINE_INSTRUCTION(uint8, zip_first_bytes, "vpunpcklbw")
DEFINE_INSTRUCTION(uint8, zip_last_bytes, "vpunpckhbw")
// Unsigned bytes times signed bytes, and signed shorts times signed shorts. Neighbouring products are added.
DEFINE_INSTRUCTION(uint8, byte_products, "vpmaddubsw")
DEFINE_INSTRUCTION(uint8, short_products, "vpmaddwd")
// Given plain additions, the compiler gathers all the terms first, and runs out of registers.
// The sums must not overflow as signed numbers.
DEFINE_INSTRUCTION(uint8, add_shorts, "vpaddw")
DEFINE_INSTRUCTION(uint8, add_ints, "vpaddd")

INLINE floats load_halves(global const ushort *from) {
    floats result;
    __asm__("vcvtph2ps %1, %0" : "=v"(result) : "m"(*(global const WIDE(ushort) *)from));
    return result;
}

INLINE void pause_core() { __builtin_ia32_pause(); }
INLINE ulong clock_ticks() { return __builtin_ia32_rdtsc(); }

#if defined(VNNI_EVEX) || defined(VNNI_VEX)
INLINE ints add_dot_products(ints sum, uints codes, ints quad) {
#ifdef VNNI_EVEX
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(quad));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(quad));
#endif
    return sum;
}
#endif

#ifdef VNNI_EVEX
// On Zen 4 a broadcast into a register takes a vector unit's slot, and one within the instruction is free.
#define HAS_EMBEDDED_BROADCAST
INLINE ints add_broadcast_products(ints sum, uints codes, global const int *quad) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(*quad));
    return sum;
}
#endif

#ifdef VBMI
INLINE uints permute_bytes(uints table, uints index) {
    uints found;
    __asm__("vpermb %2, %1, %0" : "=v"(found) : "v"(index), "v"(table));
    return found;
}
#endif

#elif defined(X86)

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef char bytes32 __attribute__((ext_vector_type(32)));
typedef char bytes64 __attribute__((ext_vector_type(64)));
#define AS(type, value) __builtin_astype(value, type)
#define INTRINSIC(symbol) __attribute__((const)) __asm__("llvm." symbol)

#define DEFINE_INTRINSIC(type, name, result, operand, symbol) \
    result name##_intrinsic(operand, operand) INTRINSIC(symbol); \
    INLINE type name(type a, type b) { return AS(type, name##_intrinsic(AS(operand, a), AS(operand, b))); }
DEFINE_INTRINSIC(uint8, shuffle_bytes, bytes32, bytes32, "x86.avx2.pshuf.b")
DEFINE_INTRINSIC(uint8, byte_products, short16, bytes32, "x86.avx2.pmadd.ub.sw")
DEFINE_INTRINSIC(uint8, short_products, int8, short16, "x86.avx2.pmadd.wd")
// Saturating additions cost the same as plain ones, and the compiler may not reorder them.
DEFINE_INTRINSIC(uint8, add_shorts, short16, short16, "sadd.sat.v16i16")
INLINE uint8 add_ints(uint8 a, uint8 b) { return a + b; }

// Each half of a vector is zipped by itself.
#define ZIP_4(at) (at), (at) + 32, (at) + 1, (at) + 33, (at) + 2, (at) + 34, (at) + 3, (at) + 35
#define ZIP(a, b, at) \
    AS(uint8, __builtin_shufflevector(AS(bytes32, a), AS(bytes32, b), ZIP_4(at), ZIP_4(at + 4), ZIP_4(at + 16), ZIP_4(at + 20)))
INLINE uint8 zip_first_bytes(uint8 a, uint8 b) { return ZIP(a, b, 0); }
INLINE uint8 zip_last_bytes(uint8 a, uint8 b) { return ZIP(a, b, 8); }

void pause_core(void) __asm__("llvm.x86.sse2.pause");
ulong clock_ticks(void) __asm__("llvm.x86.rdtsc");

// vload_half would be a call into the driver's library.
INLINE floats load_halves(global const ushort *from) {
    return __builtin_convertvector(*(global const WIDE(half) *)from, floats);
}

#if defined(VNNI_EVEX) || defined(VNNI_VEX)
// The operands were typed as ints before LLVM 22. The wrong type aborts the compiler.
#if __clang_major__ < 22
typedef ints DotOperand;
#else
typedef char DotOperand __attribute__((ext_vector_type(4 * LANES)));
#endif
#ifdef VNNI_EVEX
ints dot_intrinsic(ints, DotOperand, DotOperand) INTRINSIC("x86.avx512.vpdpbusd.512");
#else
ints dot_intrinsic(ints, DotOperand, DotOperand) INTRINSIC("x86.avx512.vpdpbusd.256");
#endif
INLINE ints add_dot_products(ints sum, uints codes, ints quad) {
    return dot_intrinsic(sum, AS(DotOperand, codes), AS(DotOperand, quad));
}
#endif

#ifdef VBMI
DEFINE_INTRINSIC(uints, permute_bytes, bytes64, bytes64, "x86.avx512.permvar.qi.512")
#endif

#else

// The one operation here that the other sets need too.
INLINE floats load_halves(global const ushort *from) { return WIDE(vload_half)(0, (global const half *)from); }

#endif
