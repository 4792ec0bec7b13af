// Tiles of 1-bit or 2-bit weights times a band of eight rows, with no multiplying. A vector's lanes are the rows:
// each byte of weights indexes a table that holds its partial dot product with all eight rows. The sums and
// their order are those of matmul.cl. The host defines BAND and MOST_TILES.

#define BLOCK_BYTES (4 * BITS)  // of one output's weights
// No ternary byte is above 0xaa, and tables 4 KB apart would crowd the same sets of the L1 cache.
#define ENTRIES (BITS == 1 ? 256 : 172)
#define IS_USED(nibble) (BITS == 1 || ((nibble) % 4 < 3 && (nibble) < 12))

typedef short8 Tables[BLOCK_BYTES][ENTRIES];
// Even rows and odd rows are kept apart, because a pair of shorts splits that way without a shuffle.
typedef struct { float4 rows[2]; } Sums;

// A nibble's inputs lie four apart.
INLINE short8 nibble_sum(const int nibble, const short8 *inputs) {
    short8 sum = 0;
    UNROLL for (int plane = 0; plane < PLANES / 2; plane++)
        sum += (short)((CODES(nibble, plane) & 3) - ZERO_CODE) * inputs[4 * plane];
    return sum;
}

#define OF_ROWS(field) \
    (rows[0]->field, rows[1]->field, rows[2]->field, rows[3]->field, rows[4]->field, rows[5]->field, rows[6]->field, rows[7]->field)

INLINE void fill_band_tables(global const Block *const rows[BAND], Tables tables) {
    short8 inputs[BLOCK];
    _Pragma("nounroll") for (int quad = 0; quad < BLOCK / 4; quad++) {
        int8 four = (int8)OF_ROWS(quads[quad]);
        UNROLL for (int byte = 0; byte < 4; byte++) inputs[4 * quad + byte] = convert_short8(four << (24 - 8 * byte) >> 24);
    }
    _Pragma("nounroll") for (int byte = 0; byte < BLOCK_BYTES; byte++) {
        const short8 *own = inputs + byte / 4 * 4 * PLANES + byte % 4;
        short8 lows[16], highs[16];
        UNROLL for (int nibble = 0; nibble < 16; nibble++) {
            lows[nibble] = nibble_sum(nibble, own);
            highs[nibble] = nibble_sum(nibble, own + 2 * PLANES);
        }
        _Pragma("nounroll") for (int high = 0; high < 16; high++) if (IS_USED(high))
            UNROLL for (int low = 0; low < 16; low++) if (IS_USED(low)) tables[byte][16 * high + low] = highs[high] + lows[low];
    }
}

INLINE short8 pick(const short8 *table, ulong bytes, const int byte) {
    return table[bytes >> 8 * byte & 0xff];
}

// The block's sum for the `i`th of eight outputs.
INLINE short8 block_sum(const Tables tables, const ulong bytes[BLOCK_BYTES], const int i) {
    short8 sum = 0;
    UNROLL for (int byte = 0; byte < BLOCK_BYTES; byte++)
        sum += pick(tables[byte], bytes[byte / 4 * 4 + i / 2], i % 2 * 4 + byte % 4);
    return sum;
}

// Each short sum is widened into the high half of an int, so `scales` are the rows' own times 2^-16.
// No scale that is used becomes denormal.
INLINE void add_band_block(global const Group *group, int block, const bool first, const bool last,
                           const Tables tables, Sums scales, Sums *scaled, Sums *totals) {
    floats weight_scales[TILE_VECTORS];
    if (last) UNROLL for (int v = 0; v < TILE_VECTORS; v++) weight_scales[v] = load_halves(group->scales + v * LANES);
    global const ulong *words = (global const ulong *)group->words[block * BITS];
    _Pragma("nounroll") for (size_t eight = 0; eight < TILE / 8; eight++, scaled += 8, totals += 8) {
        const float *own_scales = (const float *)weight_scales + 8 * eight;
        ulong bytes[BLOCK_BYTES];
        UNROLL for (int i = 0; i < BLOCK_BYTES; i++) bytes[i] = words[i / 4 * 16 + 4 * eight + i % 4];
        UNROLL for (int i = 0; i < 8; i++) {
            int4 pairs = as_int4(block_sum(tables, bytes, i));
            UNROLL for (int odd = 0; odd < 2; odd++) {
                float4 sum = convert_float4(odd ? pairs & ~0xffff : pairs << 16);
                sum = fma(sum, scales.rows[odd], first ? (float4)0.0f : scaled[i].rows[odd]);
                if (last) totals[i].rows[odd] = fma(sum, (float4)own_scales[i], totals[i].rows[odd]);
                else scaled[i].rows[odd] = sum;
            }
        }
    }
}

// A work-item owns many tiles, to amortize the cost of its tables. The grid's second dimension is the band.
kernel void matmul_bands(PRODUCT_PARAMETERS) {
    size_t first = get_global_id(0) * all_tiles / get_global_size(0);
    int own = (get_global_id(0) + 1) * all_tiles / get_global_size(0) - first;
    int all_rows = outputs_only ? step->outputs : step->rows;
    int groups = width / GROUP, row = get_global_id(1) * BAND;
    Tables tables __attribute__((aligned(64)));
    Sums scaled[MOST_TILES][TILE] __attribute__((aligned(64))), totals[MOST_TILES][TILE] __attribute__((aligned(64)));
    for (int tile = 0; tile < own; tile++)
        for (int column = 0; column < TILE; column++) totals[tile][column] = (Sums){{(float4)0.0f, (float4)0.0f}};
    // Two loops, as a branch on `index % 4` compiles to a 2-bit integer, which Oclgrind gets wrong.
    for (int along = 0; along < groups; along++) _Pragma("nounroll") for (int block = 0; block < GROUP / BLOCK; block++) {
        int index = along * (GROUP / BLOCK) + block;
        global const Block *rows[BAND];
        UNROLL for (int r = 0; r < BAND; r++) {
            int real = min(row + r, all_rows - 1);  // a short band repeats its last row
            rows[r] = blocks + first_block(real, width) + index * rows_in_group(real, all_rows);
        }
        fill_band_tables(rows, tables);
        float8 row_scales = (float8)OF_ROWS(scale) * 0x1p-16f;
        Sums scales = {{row_scales.even, row_scales.odd}};
        global const Group *group = tiles + first * groups + along;
        _Pragma("nounroll") for (int tile = 0; tile < own; tile++, group += groups) {
            fetch((global const char *)(group + 1) + block * BLOCK_BYTES * TILE, 2 * BITS + 1);
            if (block == 0) add_band_block(group, block, true, false, tables, scales, scaled[tile], totals[tile]);
            else if (block < GROUP / BLOCK - 1) add_band_block(group, block, false, false, tables, scales, scaled[tile], totals[tile]);
            else add_band_block(group, block, false, true, tables, scales, scaled[tile], totals[tile]);
        }
    }
    for (int tile = 0; tile < own; tile++)
        for (int r = 0; r < min(BAND, all_rows - row); r++) {
            floats outputs[TILE_VECTORS];
            UNROLL for (int column = 0; column < TILE; column++)
                ((float *)outputs)[column] = ((float *)&totals[tile][column].rows[r % 2])[r / 2];
            store(outputs, mode, out + (size_t)(row + r) * out_stride + out_column, first + tile);
        }
}
