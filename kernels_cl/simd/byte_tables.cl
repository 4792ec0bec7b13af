// Look-up tables for 1-bit products with one byte an entry, for tile_permutes.cl and tile_shuffles.cl.
//
// A nibble of weights meets four inputs, and so has 16 possible dot products. They are computed from the
// inputs' floats, and each is then rounded once, to 8 bits. That is mostly closer than rounding every input
// first, and half the size of the exact sum of rounded inputs.
//
// An entry stands for (entry - ZERO_ENTRY) * multiplier * table_scale. Each table has its own integer multiplier,
// so an outlier costs only its own table any precision. The float scale is shared by a span of inputs.

#if BYTE_TABLES

#define SPAN 128  // the weights in a 1-bit group
// A low-bit embedding gives inputs of equal sizes, whose sums are all of the largest entry, half of it or 0.
// With 127, every half would be rounded the same way, and the errors would add up.
#define LARGEST_ENTRY 126

// The inputs that meet one bit of one nibble, in each of a word's four bytes; see tiles.cl.
INLINE float4 nibble_inputs(global const float *values, int nibble, int bit) {
    return ((global const float4 *)values)[4 * nibble + bit];
}

// The largest entries of those four tables.
INLINE float4 largest_entries(global const float *values, int nibble) {
    float4 sum = 0.0f;
    UNROLL for (int bit = 0; bit < 4; bit++)
        sum += as_float4(as_int4(nibble_inputs(values, nibble, bit)) & 0x7fffffff);
    return sum;
}

#ifdef VBMI

// The entries are unsigned and the multipliers signed. Sums have 32 bits, so each multiplier may fill its byte.
#define ZERO_ENTRY 128
#define LARGEST_MULTIPLIER 127

// The size of entry that gets the largest multiplier: that of the span's largest table.
INLINE float span_size(global const float *values) {
    int4 sizes = 0;  // compared as integers, a NaN is the largest, and so reaches the logits
    for (int nibble = 0; nibble < SPAN / 16; nibble++) {
        int4 size = as_int4(largest_entries(values, nibble)) & 0x7fffffff;
        sizes = LARGER(size, sizes);
    }
    int2 two = LARGER(sizes.lo, sizes.hi);
    return as_float(LARGER(two.x, two.y));
}

INLINE void put_multipliers(const int4 multipliers[2], global Block *block) {
    UNROLL for (int nibble = 0; nibble < 2; nibble++)
        block->multipliers[nibble] = as_int(__builtin_convertvector(multipliers[nibble], char4));
}

#else

// The entries are signed and the multipliers unsigned. A span's sum has 16 bits, so its 32 multipliers may add up
// to 32767 / LARGEST_ENTRY, which is 260. They share this much by their tables' sizes, and each is rounded up.
#define ZERO_ENTRY 0
#define LARGEST_MULTIPLIER 227

// The size of entry that gets the largest multiplier: that of all the span's tables together.
INLINE float span_size(global const float *values) {
    float4 sizes = 0.0f;
    for (int nibble = 0; nibble < SPAN / 16; nibble++) sizes += largest_entries(values, nibble);
    return (sizes.x + sizes.z) + (sizes.y + sizes.w);
}

// For each byte of weights, its two nibbles' multipliers, twice.
INLINE void put_multipliers(const int4 multipliers[2], global Block *block) {
    int4 pairs = multipliers[0] | multipliers[1] << 8;
    UNROLL for (int byte = 0; byte < 4; byte++) block->multipliers[byte] = pairs[byte] | pairs[byte] << 16;
}

#endif

// Returns the multipliers of the block's tables, added up in pairs.
INLINE int4 fill_byte_tables(global const float *values, float to_multiplier, global Block *block) {
    const int16 nibbles = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    int4 multipliers[2];
    UNROLL for (int nibble = 0; nibble < 2; nibble++) {
        // Rounded up, so that the entries fit.
        int4 wanted = __builtin_convertvector(largest_entries(values, nibble) * to_multiplier, int4) + 1;
        multipliers[nibble] = wanted > LARGEST_MULTIPLIER ? (int4)LARGEST_MULTIPLIER : wanted;

        float4 to_entry = LARGEST_ENTRY * to_multiplier / convert_float4(multipliers[nibble]);
        float4 inputs[4];
        UNROLL for (int bit = 0; bit < 4; bit++) inputs[bit] = nibble_inputs(values, nibble, bit) * to_entry;
        UNROLL for (int byte = 0; byte < 4; byte++) {
            float16 entries = 0.0f;
            UNROLL for (int bit = 0; bit < 4; bit++) {
                float16 weights = convert_float16(2 * (nibbles >> bit & 1) - 1);
                entries = fma(weights, (float16)inputs[bit][byte], entries);
            }
            block->tables[nibble][byte] = __builtin_convertvector(as_int16(entries + (ROUNDER + ZERO_ENTRY)), char16);
        }
    }
    put_multipliers(multipliers, block);
    return multipliers[0] + multipliers[1];
}

// A row's blocks are `stride` apart.
INLINE void fill_span_tables(global const float *values, global Block *blocks, int stride) {
    float size = span_size(values);
    float to_multiplier = size > 1e-30f ? LARGEST_MULTIPLIER / size : 0.0f;

    int4 sums = 0;
    for (int i = 0; i < SPAN / BLOCK; i++) sums += fill_byte_tables(values + i * BLOCK, to_multiplier, blocks + i * stride);
    blocks->table_scale = size / (LARGEST_ENTRY * LARGEST_MULTIPLIER);
    blocks->minus_offsets = -ZERO_ENTRY * (sums.x + sums.y + sums.z + sums.w);
}

#endif
