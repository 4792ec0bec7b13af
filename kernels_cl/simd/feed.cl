// What a kernel does with a result that is the next product's input.

// The last arguments of each kernel whose result is a product's input. A `rotation` of 0 means none.
#define FEED_PARAMETERS \
    int rotation, global const float *signs, global float *rotated, global Block *blocks
#define FEED_ARGUMENTS get_global_id(0), get_global_size(0), rotation, signs, rotated, blocks

// Rotates and quantizes one row. Kernels that call it run one work-item for each row.
INLINE void feed(global const float *values, int width, int row, int rows, FEED_PARAMETERS) {
    if (rotation) {
        rotated += (size_t)row * width;
        for (int i = 0; i < width; i += LANES) AT(rotated + i) = AT(values + i) * AT(signs + i);
        hadamard(rotated, width, rotation);
        values = rotated;
    }
    blocks += first_block(row, width);
    int stride = rows_in_group(row, rows);
    for (int i = 0; i < width / BLOCK; i++) quantize_block(values + i * BLOCK, blocks + i * stride);
#if BYTE_TABLES
    for (int at = 0; at + SPAN <= width; at += SPAN) fill_span_tables(values + at, blocks + at / BLOCK * stride, stride);
#endif
}
