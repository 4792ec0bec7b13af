// A 1-bit tile times rows on AVX2. A byte shuffle looks up one nibble of all 32 outputs' weights in a row's table
// (byte_tables.cl). The entries of a byte's two nibbles are zipped, multiplied by their tables' multipliers and added.
// A group of weights meets one span of inputs, so its sum stays an exact short, and is scaled once.

#define EACH_ROW UNROLL for (int r = 0; r < ROW_GROUP; r++) if (r < rows)
#define EACH_VECTOR UNROLL for (int v = 0; v < TILE_VECTORS; v++)

INLINE uints look_up(global const char16 *table, uints nibbles) {
    return shuffle_bytes(as_uint4(*table).s01230123, nibbles);
}

INLINE void add_byte(uints low_nibbles, uints high_nibbles, global const Block *block, const int byte, uints sums[2]) {
    uints low = look_up(&block->tables[0][byte], low_nibbles);
    uints high = look_up(&block->tables[1][byte], high_nibbles);
    uints multipliers = (uint)block->multipliers[byte];
    sums[0] = add_shorts(sums[0], byte_products(multipliers, zip_first_bytes(low, high)));
    sums[1] = add_shorts(sums[1], byte_products(multipliers, zip_last_bytes(low, high)));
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
            fetch_ahead(bytes, 2);
            UNROLL for (int byte = 0; byte < 4; byte++) {
                uints low_nibbles = bytes[byte] & 0x0f0f0f0fu, high_nibbles = bytes[byte] >> 4 & 0x0f0f0f0fu;
                EACH_ROW add_byte(low_nibbles, high_nibbles, blocks + r, byte, sums[r]);
            }
            blocks += rows;
            bytes += 4;
        }
        EACH_VECTOR {
            floats scale = load_halves(group->scales + v * LANES);
            EACH_ROW totals[r][v] = fma(widen(sums[r][v / 2], v % 2) * first[r].table_scale, scale, totals[r][v]);
        }
    }
}

INLINE void add_products(global const Group *tile, int groups, global const Block *blocks, int rows,
                         floats totals[ROW_GROUP][TILE_VECTORS]) {
    UNROLL for (int count = 1; count <= ROW_GROUP; count++)
        if (count == rows) multiply(tile, groups, blocks, count, totals);
}
