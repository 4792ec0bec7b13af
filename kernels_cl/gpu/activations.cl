// The input of a matrix product: floats, rotated if the matrix is, then cut to 8 bits with a scale
// for each BLOCK. Rows lie in slabs of SLAB, as [slab][block][row], which is how matrix units read
// them; a lone row has a slab to itself.

#define BLOCK 32
#define SLAB 8

typedef struct {
    global int *quads;  // BLOCK / 4 for each block
    global float *scales;
    global int *minus_sums;
} Inputs;

INLINE Inputs inputs_in(global int *buffer, int rows, int width) {
    int blocks = (rows == 1 ? 1 : (rows + ROW_PADDING - 1) / ROW_PADDING * ROW_PADDING) * (width / BLOCK);
    return (Inputs){buffer, (global float *)(buffer + 8 * blocks), buffer + 9 * blocks};
}
