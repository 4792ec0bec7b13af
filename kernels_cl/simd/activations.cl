// The input of a matrix product: a row of floats, rotated if the matrix is, then quantized to 8 bits.

// Rows may also carry look-up tables, of one of two kinds: x86's are in byte_tables.cl.
// TABLES is the most bits of the weights that use them, or 0.
#ifdef X86
#define BYTE_TABLES TABLES
#else
#define BYTE_TABLES 0
#endif
#define EXACT_TABLES (TABLES && !BYTE_TABLES)

// A scale for every 32 values keeps a few outlier channels from costing the rest their precision.
#define BLOCK 32
typedef struct {
    int quads[BLOCK / 4];  // four int8 values each
    float scale;
    int minus_sum;  // corrects for the weights' codes being unsigned
#if BYTE_TABLES
    int multipliers[4];  // bytes, in the order that the product wants
    float table_scale;  // the same throughout a span
    int minus_offsets;  // in a span's first block: corrects for its entries being unsigned, if they are
    // By the nibble of a byte, and then the byte of a word.
    char16 tables[2][4] __attribute__((aligned(64)));
#elif EXACT_TABLES
    int minus_size;  // minus the sum of the absolute values
    // By the nibble of a byte, the low or high part of the entries, and the byte of a word.
    uint4 tables[2][2][4] __attribute__((aligned(64)));
#endif
} Block;

// Rows lie in groups of ROW_GROUP, interleaved block by block, so a product reads one stream.
INLINE int rows_in_group(int row, int rows) {
    return min(ROW_GROUP, rows - row / ROW_GROUP * ROW_GROUP);
}
INLINE size_t first_block(int row, int width) {
    return (size_t)(row / ROW_GROUP * ROW_GROUP) * (width / BLOCK) + row % ROW_GROUP;
}

// The normalised Walsh-Hadamard transform of each run of `size` values, in place.
INLINE void hadamard(global float *values, int width, int size) {
    float scale = 1.0f / sqrt((float)size);
    for (int start = 0; start < width; start += size) {
        global float8 *run = (global float8 *)(values + start);
        for (int i = 0; i < size / 8; i++) {
            float8 v = run[i] * scale;
            v = fma(v, (float8)(1, -1, 1, -1, 1, -1, 1, -1), v.s10325476);
            v = fma(v, (float8)(1, 1, -1, -1, 1, 1, -1, -1), v.s23016745);
            run[i] = fma(v, (float8)(1, 1, 1, 1, -1, -1, -1, -1), v.s45670123);
        }
        for (int gap = 1; gap < size / 8; gap *= 2) {
            for (int pair = 0; pair < size / 16; pair++) {
                int i = pair + (pair & -gap);
                float8 a = run[i], b = run[i + gap];
                run[i] = a + b;
                run[i + gap] = a - b;
            }
        }
    }
}

// The largest absolute value. Compared as integers, a NaN is the largest, and so reaches the logits.
INLINE float largest_size(global const float *values, const int count) {
    ints sizes = 0;
    UNROLL for (int i = 0; i < count; i += LANES) {
        ints size = as_ints(AT(values + i)) & 0x7fffffff;
        sizes = LARGER(size, sizes);
    }
    return as_float(max_ints(sizes));
}

#if EXACT_TABLES
// Arm's look-up tables for 1-bit products. A nibble of weights meets four inputs, and has a table of 16 entries.
// An entry is the sum of |input| over those inputs whose sign agrees with their weight's. So a block's dot
// product is twice the sum of its eight entries, minus the sum of |input| over all 32.
// Entries reach 508. Each is split at bit 4 into a low and a high part, so that eight parts add up in a byte.
INLINE void fill_tables(global Block *block) {
    const short16 nibbles = (short16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    short16 sizes = 0;
    UNROLL for (int i = 0; i < BLOCK / 4; i++) {
        short16 entries = 0;
        UNROLL for (short bit = 0; bit < 4; bit++) {
            short16 input = ((global const char *)block->quads)[i % 2 * 16 + 4 * bit + i / 2];
            short16 product = (nibbles >> bit & (short)1) != (short)0 ? input : -input;
            entries += LARGER(product, (short16)0);
        }
        block->tables[i % 2][0][i / 2] = as_uint4(convert_uchar16(entries & (short)15));
        block->tables[i % 2][1][i / 2] = as_uint4(convert_uchar16(entries >> (short)4));
        sizes += entries;
    }
    block->minus_size = -(sizes.s0 + sizes.sf);  // every input agrees with one of two opposite nibbles
}
#endif

INLINE void quantize_block(global const float *values, global Block *block) {
    float largest = largest_size(values, BLOCK);
    float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
    ints sum = 0;
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        floats rounded = fma(AT(values + i), (floats)inverse, (floats)ROUNDER);
        ints whole = as_ints(rounded) - as_int(ROUNDER);
        WIDE(vstore)(WIDE(convert_char)(whole), 0, (global char *)block->quads + i);
        sum += whole;
    }
    block->scale = largest / 127.0f;
    block->minus_sum = -sum_ints(sum);
#if EXACT_TABLES
    fill_tables(block);
#endif
}
