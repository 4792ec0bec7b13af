// Tiles times quantised rows. Each output is built in one order, whatever rows share the step:
// an exact integer sum a block, blocks in order within a group, then groups in order.
// `multiply_tile` comes from tile_products.cl or tile_shuffles.cl.

INLINE void store(const floats totals[TILE_VECTORS], int mode, global float *row, size_t tile) {
    if (mode == SWIGLU) {
        // The tile's first half is gate rows, and its second half their up rows.
        for (int v = 0; v < TILE_VECTORS / 2; v++)
            AT(row + tile * TILE / 2 + v * LANES) = silu(totals[v]) * totals[TILE_VECTORS / 2 + v];
    } else {
        global floats *to = &AT(row + tile * TILE);
        for (int v = 0; v < TILE_VECTORS; v++) to[v] = mode == ADD_TO ? to[v] + totals[v] : totals[v];
    }
}

// A work-item owns a tile. On a CPU it takes all the rows, so the tile stays in its cache;
// elsewhere the second dimension shares them out.
kernel void matmul(global const Step *step, int outputs_only, global const Group *tiles, int width,
                   global const Block *blocks, int mode, global float *out, int out_column,
                   int out_stride) {
    size_t tile = get_global_id(0);
    int all_rows = outputs_only ? step->outputs : step->rows;
    int groups = width / GROUP;
    tiles += tile * groups;
    for (int row = get_global_id(1) * ROW_GROUP; row < all_rows;
         row += get_global_size(1) * ROW_GROUP) {
        int rows = rows_in_group(row, all_rows);
        floats totals[ROW_GROUP][TILE_VECTORS];
        multiply_tile(tiles, groups, blocks + first_block(row, width), rows, totals);
        for (int r = 0; r < rows; r++)
            store(totals[r], mode, out + (size_t)(row + r) * out_stride + out_column, tile);
    }
}
