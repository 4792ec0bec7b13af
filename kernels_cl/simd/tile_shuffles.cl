// A 1-bit or ternary tile times rows on AVX2. A byte shuffle looks up one nibble of all 32 outputs' weights in a
// row's table (byte_tables.cl). Two tables' entries are zipped, multiplied by those tables' multipliers and added.
// A ternary weight is stored as two signs (tiles.cl), so its table is looked in twice.
// A group of weights lies within one span of inputs, so its sum stays an exact short, and is scaled once.

#define EACH_ROW UNROLL for (int r = 0; r < ROW_GROUP; r++) if (r < rows)
#define EACH_VECTOR UNROLL for (int v = 0; v < TILE_VECTORS; v++)
#define EACH_SIGN UNROLL for (int sign = 0; sign < BITS; sign++)

// The nibbles that go to a block's `tables[side][byte]`.
INLINE uints nibbles_of(global const uints *bytes, const int sign, const int side, const int byte) {
    return (BITS == 1 ? bytes[byte] >> 4 * side : bytes[4 * side + byte] >> 4 * sign) & 0x0f0f0f0fu;
}

INLINE void add_entries(const uints nibbles[BITS][2], global const Block *block, const int byte, uints sums[2]) {
    uints tables[2], multipliers = (uint)block->multipliers[byte];
    UNROLL for (int side = 0; side < 2; side++) tables[side] = as_uint4(block->tables[side][byte]).s01230123;
    EACH_SIGN {
        uints low = shuffle_bytes(tables[0], nibbles[sign][0]), high = shuffle_bytes(tables[1], nibbles[sign][1]);
        sums[0] = add_shorts(sums[0], byte_products(multipliers, zip_first_bytes(low, high)));
        sums[1] = add_shorts(sums[1], byte_products(multipliers, zip_last_bytes(low, high)));
    }
}

// The even or the odd shorts.
INLINE floats widen(uints shorts, const int odd) {
    return to_floats(odd ? as_ints(shorts) >> 16 : as_ints(short_products(shorts, 1)));
}

// `rows` is a constant at each call, so the loops unroll into registers and each nibble serves all the rows.
INLINE void multiply(global const Group *group, int groups, global const Block *blocks, const int rows,
                     floats totals[ROW_GROUP][TILE_VECTORS]) {
    for (; groups; groups--, group++) {
        uints sums[ROW_GROUP][2];
        global const Block *first = blocks;
        EACH_ROW sums[r][0] = sums[r][1] = 0;
        fetch_ahead(group->scales, 1);
        global const uints *bytes = (global const uints *)group->words;
        _Pragma("nounroll") for (int block = 0; block < GROUP / BLOCK; block++) {
            fetch_ahead(bytes, 2 * BITS);
            UNROLL for (int byte = 0; byte < 4; byte++) {
                uints nibbles[BITS][2];
                EACH_SIGN UNROLL for (int side = 0; side < 2; side++) nibbles[sign][side] = nibbles_of(bytes, sign, side, byte);
                EACH_ROW add_entries(nibbles, blocks + r, byte, sums[r]);
            }
            blocks += rows;
            bytes += 4 * BITS;
        }
        EACH_VECTOR {
            floats scale = load_halves(group->scales + v * LANES) * (1.0f / BITS);
            EACH_ROW totals[r][v] = fma(widen(sums[r][v / 2], v % 2) * first[r].table_scale, scale, totals[r][v]);
        }
    }
}

INLINE void add_products(global const Group *tile, int groups, global const Block *blocks, int rows,
                         floats totals[ROW_GROUP][TILE_VECTORS]) {
    UNROLL for (int count = 1; count <= ROW_GROUP; count++)
        if (count == rows) multiply(tile, groups, blocks, count, totals);
}
