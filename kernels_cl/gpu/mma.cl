// A block's integer sums on NVIDIA's tensor cores (see matmul.cl). A team is a warp. The weights
// are the 16 x 32 operand, and a slab the 32 x 8 one: lane 4g + t supplies quads t and t + 4 of
// columns g and g + 8 and of row g, and gets those columns of rows 2t and 2t + 1.
// With EMULATED, Intel's sub-group shuffles stand in for the instruction.

#define COLUMN_STEP 8
#define LANE_ROWS 2
#define TEAM_INDEX (ITEM / TEAM)
#define LANE_COLUMN (ITEM % TEAM / 4)
#define LANE_QUAD (ITEM & 3)
#define LANE_ROW(r) (2 * LANE_QUAD + (r))

#ifndef EMULATED

#define TEAM_KERNEL
INLINE int4 multiply(uint4 a, int2 b, int4 c) {
    int d0, d1, d2, d3;
    __asm__ volatile(
            "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%10, %11, %12, %13};"
            : "=r"(d0), "=r"(d1), "=r"(d2), "=r"(d3)
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w));
    return (int4)(d0, d1, d2, d3);
}

#else

#define TEAM_KERNEL __attribute__((intel_reqd_sub_group_size(TEAM)))
INLINE int dot8(uint2 codes, int2 quads) {
    int8 products = convert_int8(as_uchar8(codes)) * convert_int8(as_char8(quads));
    int4 four = products.lo + products.hi;
    return four.x + four.y + four.z + four.w;
}
static __attribute__((noinline)) int4 multiply(uint4 a, int2 b, int4 c) {
    for (int t = 0; t < 4; t++) {
        uint4 codes = intel_sub_group_shuffle(a, 4 * LANE_COLUMN + t);
        int2 first = intel_sub_group_shuffle(b, 4 * LANE_ROW(0) + t);
        int2 second = intel_sub_group_shuffle(b, 4 * LANE_ROW(1) + t);
        c += (int4)(dot8(codes.xz, first), dot8(codes.xz, second), dot8(codes.yw, first), dot8(codes.yw, second));
    }
    return c;
}

#endif

typedef struct {
    uint codes[GROUP / BLOCK][2][LANE_COLUMNS];
    float scales[LANE_COLUMNS];
} Weights;
#define WEIGHT_SCALE(weights, c) (weights).scales[c]

INLINE void load_weights(global const Group *group, Weights *weights) {
    EACH_COLUMN weights->scales[c] = vload_half(LANE_COLUMN + c * COLUMN_STEP, (global const half *)group->scales);
    UNROLL for (int i = 0; i < GROUP / 16; i++) EACH_COLUMN {
        int quad = 4 * i | LANE_QUAD;
        uint word = group->words[quad / PLANES][LANE_COLUMN + c * COLUMN_STEP] >> quad % PLANES * BITS;
        weights->codes[i / 2][i % 2][c] = CODES(word, 0);
    }
}

INLINE void block_sums(const Weights *weights, int block, Inputs inputs, int at,
                       int sums[LANE_ROWS][LANE_COLUMNS]) {
    global const int *quads = inputs.quads + 8 * (at + LANE_COLUMN) + LANE_QUAD;
    int2 row = (int2)(quads[0], quads[4]);
    int2 starts = *(global const int2 *)(inputs.minus_sums + at + LANE_ROW(0)) * ZERO_CODE;
    UNROLL for (int c = 0; c < LANE_COLUMNS; c += 2) {
        const uint *low = weights->codes[block][0], *high = weights->codes[block][1];
        int4 products = multiply((uint4)(low[c], low[c + 1], high[c], high[c + 1]), row, starts.xyxy);
        sums[0][c] = products.x, sums[1][c] = products.y, sums[0][c + 1] = products.z, sums[1][c + 1] = products.w;
    }
}
