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
