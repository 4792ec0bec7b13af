// What the product kernels share.

#define PRODUCT_PARAMETERS                                                                       \
    global const Step *step, int outputs_only, global const Group *tiles, int width,             \
        global const Block *blocks, int mode, global float *out, int out_column, int out_stride, \
        int all_tiles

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
