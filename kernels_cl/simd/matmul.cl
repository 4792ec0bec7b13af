// A tiled matrix times quantized rows. Each output is summed in one order, whatever rows share the step:
// an exact integer sum for each scale of the inputs, those in order within a group, then groups in order.
// `add_products` comes from tile_products.cl, tile_permutes.cl or arm_products.cl.

// Tables are several times the size of the inputs, so they are read in slabs that serve several tiles.
// Byte tables are read so quickly that a slab should fit the L1 cache; for Arm's, L2 will do.
#define SLAB_GROUPS (BYTE_TABLES ? 24 : 96)  // over all the rows

// A work-item owns up to ITEM_TILES tiles. The grid's second dimension divides the groups of rows.
kernel void matmul(ITEM PRODUCT_PARAMETERS) {
    size_t first = get_global_id(0) * all_tiles / get_global_size(0);
    int own = (get_global_id(0) + 1) * all_tiles / get_global_size(0) - first;
    int all_rows = outputs_only ? step->outputs : step->rows;
    int groups = width / GROUP;
    for (int row = get_global_id(1) * ROW_GROUP; row < all_rows; row += get_global_size(1) * ROW_GROUP) {
        int rows = rows_in_group(row, all_rows);
        int slab = ITEM_TILES > 1 && rows > 1 ? SLAB_GROUPS / rows : groups;
        floats totals[ITEM_TILES][ROW_GROUP][TILE_VECTORS];
        for (int tile = 0; tile < own; tile++)
            for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) totals[tile][r][v] = 0.0f;
        for (int group = 0; group < groups; group += slab) {
            global const Block *inputs = blocks + first_block(row, width) + group * rows * (GROUP / BLOCK);
            _Pragma("nounroll") for (int tile = 0; tile < own; tile++)
                add_products(tiles + (first + tile) * groups + group, min(slab, groups - group), inputs, rows, totals[tile]);
        }
        for (int tile = 0; tile < own; tile++)
            for (int r = 0; r < rows; r++)
                store(totals[tile][r], mode, out + (size_t)(row + r) * out_stride + out_column, first + tile);
    }
}
