// Look-up tables for 1-bit and ternary products with one byte an entry, for tile_permutes.cl and matmul_shuffles.cl.
//
// A nibble of 1-bit weights meets four inputs, and so has 16 possible dot products. They are computed from the
// inputs' floats, and each is then rounded once, to 8 bits. That is mostly closer than rounding every input
// first, and half the size of the exact sum of rounded inputs.
//
// An entry stands for (entry - ZERO_ENTRY) * multiplier * table_scale. Each table has its own integer multiplier,
// so an outlier costs only its own table any precision. The float scale is shared by a span of inputs.

#if BYTE_TABLES

#define SPAN 128  // the most weights in a group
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
INLINE float span_size(global const float *values, int count) {
    int4 sizes = 0;  // compared as integers, a NaN is the largest, and so reaches the logits
    for (int nibble = 0; nibble < count / 16; nibble++) {
        int4 size = as_int4(largest_entries(values, nibble)) & 0x7fffffff;
        sizes = LARGER(size, sizes);
    }
    int2 two = LARGER(sizes.lo, sizes.hi);
    return as_float(LARGER(two.x, two.y));
}

// For each nibble, the multipliers of a word's four bytes.
INLINE void put_multipliers(int8 multipliers, global Block *block) {
    int2 words = as_int2(__builtin_convertvector(multipliers, char8));
    UNROLL for (int nibble = 0; nibble < 2; nibble++) block->multipliers[nibble] = words[nibble];
}

#else

// The entries are signed and the multipliers unsigned. A span's sum has 16 bits, so its 32 multipliers may add up
// to 32767 / LARGEST_ENTRY, or half that if ternary weights use each twice. They share this by their tables' sizes,
// less room for each to be rounded up.
#define ZERO_ENTRY 0
#define LARGEST_MULTIPLIER (32767 / LARGEST_ENTRY / TABLES - SPAN / 4 - 1)

// The size of entry that gets the largest multiplier: that of all the span's tables together.
INLINE float span_size(global const float *values, int count) {
    float4 sizes = 0.0f;
    for (int nibble = 0; nibble < count / 16; nibble++) sizes += largest_entries(values, nibble);
    return (sizes.x + sizes.z) + (sizes.y + sizes.w);
}

// For each byte of weights, its two nibbles' multipliers, twice.
INLINE void put_multipliers(int8 multipliers, global Block *block) {
    int4 pairs = multipliers.lo | multipliers.hi << 8;
    UNROLL for (int byte = 0; byte < 4; byte++) block->multipliers[byte] = pairs[byte] | pairs[byte] << 16;
}

#endif

// Four entries of eight tables, whose nibbles differ in their low two bits, as the bytes of words.
INLINE uint8 four_entries(const float8 low_sums[4], float8 third, float8 fourth) {
    uint8 words = 0;
    UNROLL for (int i = 0; i < 4; i++) words += as_uint8(low_sums[i] + third + fourth + (ROUNDER + 128)) << 8 * i;
    // ROUNDER's bits begin at bit 22, so those of the last two entries were shifted out.
    words -= as_uint(ROUNDER) + (as_uint(ROUNDER) << 8);
    return ZERO_ENTRY ? words : words ^ 0x80808080u;
}

// A vector's lanes are the block's eight tables. Returns their multipliers, added up in pairs.
INLINE int4 fill_byte_tables(global const float *values, float to_multiplier, global Block *block) {
    float8 sizes = (float8)(largest_entries(values, 0), largest_entries(values, 1));
    int8 multipliers = __builtin_convertvector(sizes * to_multiplier, int8) + 1;  // rounded up, so that the entries fit
    multipliers = multipliers > LARGEST_MULTIPLIER ? (int8)LARGEST_MULTIPLIER : multipliers;
    put_multipliers(multipliers, block);

    float8 to_entry = LARGEST_ENTRY * to_multiplier / convert_float8(multipliers);
    float8 x[4];
    UNROLL for (int bit = 0; bit < 4; bit++)
        x[bit] = (float8)(nibble_inputs(values, 0, bit), nibble_inputs(values, 1, bit)) * to_entry;
    const float8 low_sums[4] = {-x[0] - x[1], x[0] - x[1], x[1] - x[0], x[0] + x[1]};
    uint8 a = four_entries(low_sums, -x[2], -x[3]), b = four_entries(low_sums, x[2], -x[3]);
    uint8 c = four_entries(low_sums, -x[2], x[3]), d = four_entries(low_sums, x[2], x[3]);

    // Transposes them, so that a table's four words lie together.
    uint16 ab = (uint16)(a, b), cd = (uint16)(c, d);
    uint16 firsts = (uint16)(ab.s08194c5d, cd.s08194c5d), lasts = (uint16)(ab.s2a3b6e7f, cd.s2a3b6e7f);
    const uint8 by_byte[4] = {firsts.s018945cd, firsts.s23ab67ef, lasts.s018945cd, lasts.s23ab67ef};
    UNROLL for (int byte = 0; byte < 4; byte++) {
        block->tables[0][byte] = as_char16(by_byte[byte].lo);
        block->tables[1][byte] = as_char16(by_byte[byte].hi);
    }
    return multipliers.lo + multipliers.hi;
}

// A row's blocks are `stride` apart. Its last span may have a `count` below SPAN.
INLINE void fill_span_tables(global const float *values, int count, global Block *blocks, int stride) {
    float size = span_size(values, count);
    float to_multiplier = size > 1e-30f ? LARGEST_MULTIPLIER / size : 0.0f;

    int4 sums = 0;
    for (int i = 0; i < count / BLOCK; i++) {
        sums += fill_byte_tables(values + i * BLOCK, to_multiplier, blocks + i * stride);
        blocks[i * stride].table_scale = size / (LARGEST_ENTRY * LARGEST_MULTIPLIER);
    }
    blocks->minus_offsets = -ZERO_ENTRY * (sums.x + sums.y + sums.z + sums.w);
}

#endif
