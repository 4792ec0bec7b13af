// 1-bit or ternary tiles times rows on AVX2. A byte shuffle looks up one nibble of all 32 outputs' weights in a
// row's table (byte_tables.cl). Two tables' entries are zipped, multiplied by those tables' multipliers and added.
// A ternary weight is stored as two signs (tiles.cl), so its table is looked in twice.
// A group of weights lies within one span of inputs, so its sum stays an exact short. Groups are added in order.
//
// Loading a table takes an instruction, but a shuffle reads its nibbles from memory for free. So with several rows,
// nibbles are unpacked into the L1 cache first, and each table that is loaded serves a *pass* of PASS_TILES tiles.
// The host defines that, and ITEM_TILES and ITEM_ROWS, the most that a work-item owns.

#define GROUP_BLOCKS (GROUP / BLOCK)
#define EACH(index, count) UNROLL for (int index = 0; index < (count); index++)

// What one byte of a block's words looks up, by sign and by which of that byte's two tables it goes to.
typedef struct { uints of[BITS][2]; } Nibbles;
typedef struct { uints sides[2], multipliers; } Tables;

INLINE Nibbles unpack(global const Group *group, int block, const int byte) {
    global const uints *bytes = (global const uints *)group->words[block * BITS];
    Nibbles nibbles;
    EACH(sign, BITS) EACH(side, 2)
        nibbles.of[sign][side] = (BITS == 1 ? bytes[byte] >> 4 * side : bytes[4 * side + byte] >> 4 * sign) & 0x0f0f0f0fu;
    return nibbles;
}

INLINE Tables load_tables(global const Block *block, const int byte) {
    Tables tables = {.multipliers = (uint)block->multipliers[byte]};
    EACH(side, 2) tables.sides[side] = as_uint4(block->tables[side][byte]).s01230123;
    return tables;
}

INLINE void add_entries(Tables tables, const Nibbles *nibbles, uints sums[2]) {
    EACH(sign, BITS) {
        uints low = shuffle_bytes(tables.sides[0], nibbles->of[sign][0]);
        uints high = shuffle_bytes(tables.sides[1], nibbles->of[sign][1]);
        sums[0] = add_shorts(sums[0], byte_products(tables.multipliers, zip_first_bytes(low, high)));
        sums[1] = add_shorts(sums[1], byte_products(tables.multipliers, zip_last_bytes(low, high)));
    }
}

INLINE floats weight_scales(global const Group *group, const int vector) {
    return load_halves(group->scales + vector * LANES) * (1.0f / BITS);
}

// A vector of outputs is the even or the odd shorts of one of the two sums.
INLINE floats add_group(const uints sums[2], const int vector, float table_scale, floats scales, floats total) {
    uints shorts = sums[vector / 2];
    ints widened = vector % 2 ? as_ints(shorts) >> 16 : as_ints(short_products(shorts, 1));
    return fma(to_floats(widened) * table_scale, scales, total);
}

// One row is bound by memory, which is quickest to read in order, a tile at a time.
INLINE void multiply_one_row(global const Group *group, int groups, global const Block *blocks, floats totals[TILE_VECTORS]) {
    for (; groups; groups--, group++, blocks += GROUP_BLOCKS) {
        uints sums[2] = {0, 0};
        fetch_ahead(group->scales, 1);
        _Pragma("nounroll") for (int block = 0; block < GROUP_BLOCKS; block++) {
            fetch_ahead(group->words[block * BITS], 2 * BITS);
            EACH(byte, 4) {
                Nibbles nibbles = unpack(group, block, byte);
                add_entries(load_tables(blocks + block, byte), &nibbles, sums);
            }
        }
        EACH(v, TILE_VECTORS) totals[v] = add_group(sums, v, blocks->table_scale, weight_scales(group, v), totals[v]);
    }
}

// One group of each of a pass's tiles.
typedef struct {
    Nibbles nibbles[GROUP_BLOCKS][4][PASS_TILES];
    floats scales[PASS_TILES][TILE_VECTORS];
} Unpacked;

INLINE void unpack_group(global const Group *group, Unpacked *to, int tile) {
    fetch(group + 2, sizeof(Group) / 64);
    EACH(v, TILE_VECTORS) to->scales[tile][v] = weight_scales(group, v);
    EACH(block, GROUP_BLOCKS) EACH(byte, 4) to->nibbles[block][byte][tile] = unpack(group, block, byte);
}

// The row's blocks are `stride` apart.
INLINE void multiply_pass(const Unpacked *weights, global const Block *blocks, int stride, floats totals[][TILE_VECTORS]) {
    uints sums[PASS_TILES][2];
    EACH(tile, PASS_TILES) sums[tile][0] = sums[tile][1] = 0;
    _Pragma("nounroll") for (size_t block = 0; block < GROUP_BLOCKS; block++) EACH(byte, 4) {
        Tables tables = load_tables(blocks + block * stride, byte);
        EACH(tile, PASS_TILES) add_entries(tables, &weights->nibbles[block][byte][tile], sums[tile]);
    }
    EACH(tile, PASS_TILES) EACH(v, TILE_VECTORS)
        totals[tile][v] = add_group(sums[tile], v, blocks->table_scale, weights->scales[tile][v], totals[tile][v]);
}

// The grid divides the tiles and the rows.
kernel void matmul(ITEM PRODUCT_PARAMETERS) {
    int all_rows = outputs_only ? step->outputs : step->rows, groups = width / GROUP;
    int unit = all_rows == 1 ? 1 : PASS_TILES, units = (all_tiles + unit - 1) / unit;
    size_t first = get_global_id(0) * units / get_global_size(0) * unit;
    int own = min((int)((get_global_id(0) + 1) * units / get_global_size(0)) * unit, all_tiles) - first;
    int first_row = get_global_id(1) * ITEM_ROWS, rows = min(ITEM_ROWS, all_rows - first_row);
    tiles += first * groups;

    floats totals[ITEM_ROWS][ITEM_TILES][TILE_VECTORS];
    global const Block *inputs[ITEM_ROWS];
    int strides[ITEM_ROWS];
    for (int r = 0; r < rows; r++) {
        inputs[r] = blocks + first_block(first_row + r, width);
        strides[r] = rows_in_group(first_row + r, all_rows);
        for (int tile = 0; tile < (own + unit - 1) / unit * unit; tile++) EACH(v, TILE_VECTORS) totals[r][tile][v] = 0.0f;
    }

    if (rows == 1) {  // its blocks lie together, as ITEM_ROWS is whole groups of rows
        for (int tile = 0; tile < own; tile++) multiply_one_row(tiles + tile * groups, groups, inputs[0], totals[0][tile]);
    } else {
        for (int group = 0; group < groups; group++) for (int pass = 0; pass < own; pass += PASS_TILES) {
            Unpacked weights;
            // A short pass repeats its last tile.
            _Pragma("nounroll") for (int tile = 0; tile < PASS_TILES; tile++)
                unpack_group(tiles + min(pass + tile, own - 1) * groups + group, &weights, tile);
            _Pragma("nounroll") for (int r = 0; r < rows; r++)
                multiply_pass(&weights, inputs[r] + group * GROUP_BLOCKS * strides[r], strides[r], totals[r] + pass);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int tile = 0; tile < own; tile++)
            store(totals[r][tile], mode, out + (size_t)(first_row + r) * out_stride + out_column, first + tile);
}
