// Opens the programs in which a work-item computes on vectors: the CPU sets and `plain`.
// The host defines LANES (8 or 16) and ROW_GROUP, and X86 for the tuned sets.

// Intel's CPU runtime would also compile each kernel for 16 work-items at once. Our groups have one,
// so that code would never run, and it takes 30 times as long to build.
#ifdef cl_intel_vec_len_hint
#define LAUNCHED __attribute__((intel_vec_len_hint(1))) __kernel
#else
#define LAUNCHED __kernel
#endif

// In chain.cl's program the kernels are plain functions, whose first parameter, ITEM, is their place in the grid.
#ifdef CHAINED
typedef struct { size_t id[2], size[2]; } Item;
#define ITEM Item item,
#define get_global_id(axis) item.id[axis]
#define get_global_size(axis) item.size[axis]
#define kernel static __attribute__((noinline))
#else
#define ITEM
#define kernel LAUNCHED
#endif

#define WIDE(name) JOIN(name, LANES)

typedef WIDE(float) floats;
typedef WIDE(int) ints;
typedef WIDE(uint) uints;
#define as_floats WIDE(as_float)
#define as_ints WIDE(as_int)
#define to_floats WIDE(convert_float)
// Buffers and their rows are aligned to whole vectors.
#define AT(pointer) (*(global floats *)(pointer))
#define TILE_VECTORS (TILE / LANES)

#define ADD(a, b) ((a) + (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#if LANES == 16
#define FOLD_TO_8(op, v) op(v.lo, v.hi)
#define LANE_INDEXES (ints)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#else
#define FOLD_TO_8(op, v) v
#define LANE_INDEXES (ints)(0, 1, 2, 3, 4, 5, 6, 7)
#endif
#define DEFINE_FOLD(name, type, op)            \
    INLINE type name(WIDE(type) v) {           \
        type##8 eight = FOLD_TO_8(op, v);      \
        type##4 four = op(eight.lo, eight.hi); \
        type##2 two = op(four.lo, four.hi);    \
        return op(two.x, two.y);               \
    }
DEFINE_FOLD(sum_floats, float, ADD)
DEFINE_FOLD(max_floats, float, LARGER)
DEFINE_FOLD(sum_ints, int, ADD)
DEFINE_FOLD(max_ints, int, LARGER)

// e^x to about 2e-7, and 0 below -87. CPU drivers run the built-in exp one lane at a time.
INLINE floats exponential(floats x) {
    floats bounded = x > 88.0f ? (floats)88.0f : x;
    floats rounded = fma(bounded, (floats)M_LOG2E_F, (floats)ROUNDER);
    floats twos = rounded - ROUNDER;
    // ln 2 in two parts, so that the remainder keeps its low bits.
    floats rest = fma(twos, (floats)-0.693145752f, bounded);
    rest = fma(twos, (floats)-1.42860677e-6f, rest);
    floats series = fma(rest, (floats)(1.0f / 720), (floats)(1.0f / 120));
    series = fma(series, rest, (floats)(1.0f / 24));
    series = fma(series, rest, (floats)(1.0f / 6));
    series = fma(series, rest, (floats)0.5f);
    series = fma(series, rest, (floats)1.0f);
    series = fma(series, rest, (floats)1.0f);
    floats power = as_floats((as_ints(rounded) + 127) << 23);
    return x < -87.0f ? (floats)0.0f : series * power;
}

INLINE floats sigmoid(floats x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE floats silu(floats x) { return x / (1.0f + exponential(-x)); }

INLINE float sum_of_squares(global const float *values, int count) {
    floats sum = 0.0f;
    for (int i = 0; i < count; i += LANES) sum = fma(AT(values + i), AT(values + i), sum);
    return sum_floats(sum);
}

INLINE float inverse_rms(global const float *values, int count, float epsilon) {
    return 1.0f / sqrt(sum_of_squares(values, count) / count + epsilon);
}
