// The layout of a weight matrix. The host defines BITS (1, 2 or 8) and GROUP, the weights that
// share a scale.
//
// A tile is TILE output rows, stored as one Group after another. A 32-bit word belongs to one
// output row, so a vector of words serves LANES rows. Its plane p holds four consecutive weights,
// one a byte, at bit p * BITS of each byte: a shift and a mask make the operand of a byte product.

#define PLANES (8 / BITS)
#define GROUP_WORDS (GROUP * BITS / 32)
// A weight is (code - ZERO_CODE) * scale, as x86 byte products want one side unsigned.
#define ZERO_CODE (BITS == 8 ? 128 : 1)

typedef struct {
    ushort scales[TILE];
    uint words[GROUP_WORDS][TILE];
} Group;

// Four codes, one a byte. One bit becomes code 0 or 2.
#if BITS == 1
#define CODES(word, plane) (((plane) ? (word) >> ((plane) - 1) : (word) << 1) & 0x02020202u)
#elif BITS == 2
#define CODES(word, plane) (((word) >> (2 * (plane))) & 0x03030303u)
#else
#define CODES(word, plane) (word)
#endif

#ifdef XMX

// The matrix engines want signed weights in their own order instead: 2-bit and 8-bit ones one after
// another, and of 1-bit ones (set for -1) the first 16 in the even bits and the rest in the odd.
// XMX is their width. A block's words lie column by column, as a block read must leave them in registers.
#define WORD(group, word, column) \
    ((global uint *)(group)->words)[((word) / BITS * TILE + (column) / XMX * XMX) * BITS + (word) % BITS * XMX + (column) % XMX]
#define FIELD(weight) (BITS == 1 ? (weight) % 16 * 2 + (weight) / 16 : (weight) * BITS)
#define FIELD_MASK ((1u << BITS) - 1)

INLINE void put_word(global Group *group, int index, int column, uint planes) {
    uint word = 0;
    UNROLL for (int i = 0; i < 32 / BITS; i++) {
        int weight = (int)(CODES(planes, i / 4) >> i % 4 * 8 & 0xff) - ZERO_CODE;
        word |= (BITS == 1 ? weight < 0 : weight & FIELD_MASK) << FIELD(i);
    }
    WORD(group, index, column) = word;
}

INLINE float4 whole_weights(global const Group *group, int lane, int quad) {
    int4 fields = FIELD(quad % PLANES * 4 + (int4)(0, 1, 2, 3));
    int4 weights = (int4)as_int(WORD(group, quad / PLANES, lane)) << (32 - BITS - fields) >> (32 - BITS);
    return convert_float4(BITS == 1 ? weights | 1 : weights);
}

#elif defined(MMA)

// Each lane of a warp loads its own operands with one 16-byte read (see gpu/mma.cl). Lane 4g + t has
// quads 2t and 2t + 1, the two `side`s, of every block of columns g, g + 16, g + 8 and g + 24.
#define LANE_WORDS (GROUP_WORDS / 4)
#define SCALE_PLACE(column) ((column) % 8 * 4 + (column) / 8 % 2 * 2 + (column) / 16)
#define WORD(group, word, column, t) \
    ((global uint *)(group)->words)[((word) * 32 + (column) % 8 * 4 + (t)) * 4 + SCALE_PLACE(column) % 4]
#define MMA_WORD(block, side) (((side) * (GROUP / 32) + (block)) / PLANES)
#define MMA_SHIFT(block, side) (BITS == 1 ? 2 * (block) + 1 - (side) : ((side) * (GROUP / 32) + (block)) % PLANES * BITS)
#define PLANE_MASK (((1u << BITS) - 1) * 0x01010101u)

INLINE void put_column(global Group *group, int column, const uint *planes) {
    UNROLL for (int t = 0; t < 4; t++) {
        uint words[LANE_WORDS] = {0};
        UNROLL for (int block = 0; block < GROUP / 32; block++) UNROLL for (int side = 0; side < 2; side++) {
            int quad = 8 * block + 2 * t + side;
            uint fields = planes[quad / PLANES] >> quad % PLANES * BITS & PLANE_MASK;
            words[MMA_WORD(block, side)] |= fields << MMA_SHIFT(block, side);
        }
        UNROLL for (int word = 0; word < LANE_WORDS; word++) WORD(group, word, column, t) = words[word];
    }
}

INLINE float4 whole_weights(global const Group *group, int lane, int quad) {
    uint word = WORD(group, MMA_WORD(quad / 8, quad % 2), lane, quad % 8 / 2) >> MMA_SHIFT(quad / 8, quad % 2);
    return convert_float4(as_uchar4(CODES(word, 0))) - ZERO_CODE;
}

#else

#if defined(SHUFFLES) && BITS <= SHUFFLES

// SHUFFLES is the most bits of weights whose products are looked up by byte shuffles.
// A byte shuffle has one table for a whole vector, so the like bytes of all the columns' words lie together.
// Their order is the one that matmul_shuffles.cl and arm_tables.cl undo as they widen their sums.
#define BYTE(group, index, column, byte) ((global uchar *)(group)->words[index]) \
    [(byte) * TILE + ((column) & 4) * 4 + ((column) & 16) / 2 + ((column) & 3) * 2 + ((column) & 8) / 8]
#define BYTES_APART 1

// A ternary weight is the mean of two 1-bit weights: 1 is (+, +), 0 is (+, -), and -1 is (-, -).
// A byte's four weights have their first signs in its low nibble, and their second signs in its high one.
INLINE uint even_bits_to_nibbles(uint bits) {
    bits &= 0x55555555u;
    bits = (bits | bits >> 1) & 0x33333333u;
    return (bits | bits >> 2) & 0x0f0f0f0fu;
}

INLINE uint nibbles_to_even_bits(uint bits) {
    bits &= 0x0f0f0f0fu;
    bits = (bits | bits << 2) & 0x33333333u;
    return (bits | bits << 1) & 0x55555555u;
}

INLINE void put_word(global Group *group, int index, int column, uint planes) {
    if (BITS == 2) planes = even_bits_to_nibbles(planes | planes >> 1) | even_bits_to_nibbles(planes >> 1) << 4;
    UNROLL for (int byte = 0; byte < 4; byte++) BYTE(group, index, column, byte) = planes >> 8 * byte;
}

INLINE uint get_word(global const Group *group, int index, int column) {
    uint planes = 0;
    UNROLL for (int byte = 0; byte < 4; byte++) planes |= (uint)BYTE(group, index, column, byte) << 8 * byte;
    return BITS == 2 ? nibbles_to_even_bits(planes) + nibbles_to_even_bits(planes >> 4) : planes;
}

#else

#define BYTES_APART 0

INLINE void put_word(global Group *group, int index, int column, uint planes) { group->words[index][column] = planes; }
INLINE uint get_word(global const Group *group, int index, int column) { return group->words[index][column]; }

#endif

// Four of a row's weights, before their scale.
INLINE float4 whole_weights(global const Group *group, int lane, int quad) {
    return convert_float4(as_uchar4(CODES(get_word(group, quad / PLANES, lane), quad % PLANES))) - ZERO_CODE;
}

#endif

#ifndef MMA

#define SCALE_PLACE(column) (column)

INLINE void put_column(global Group *group, int column, const uint *planes) {
    UNROLL for (int word = 0; word < GROUP_WORDS; word++) put_word(group, word, column, planes[word]);
}

#endif
