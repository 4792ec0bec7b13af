// What a kernel does with a result that is the next product's input.
// Such a kernel's grid is the rows, and the parts of a row that the host wants for several cores.

// Its last arguments. A `rotation` of 0 means none.
#define FEED_PARAMETERS \
    int rotation, global const float *signs, global float *rotated, global Block *blocks
#define FEED_ARGUMENTS rotation, signs, rotated, blocks

// A work-item's columns of one row.
typedef struct { int row, rows, width, start, end; } Part;

// A part is whole rotations, and whole spans of byte_tables.cl.
INLINE Part part_of_row(int row, int rows, int part, int parts, int width, int rotation) {
    int unit = max(rotation, 128), units = (width + unit - 1) / unit;
    return (Part){row, rows, width, part * units / parts * unit, min((part + 1) * units / parts * unit, width)};
}
#define OWN_PART(width) \
    part_of_row(get_global_id(0), get_global_size(0), get_global_id(1), get_global_size(1), width, rotation)

// Rotates and quantizes a part of the row `values`.
INLINE void feed(global const float *values, Part part, FEED_PARAMETERS) {
    if (rotation) {
        rotated += (size_t)part.row * part.width;
        for (int i = part.start; i < part.end; i += LANES) AT(rotated + i) = AT(values + i) * AT(signs + i);
        hadamard(rotated + part.start, part.end - part.start, rotation);
        values = rotated;
    }
    blocks += first_block(part.row, part.width);
    int stride = rows_in_group(part.row, part.rows);
    for (int at = part.start; at < part.end; at += BLOCK) quantize_block(values + at, blocks + at / BLOCK * stride);
#if BYTE_TABLES
    for (int at = part.start; at < part.end; at += SPAN)
        fill_span_tables(values + at, min(SPAN, part.end - at), blocks + at / BLOCK * stride, stride);
#endif
}
