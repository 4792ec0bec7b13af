// The product with a small float matrix. A work-item makes OUTPUTS values of one row.

kernel void matmul_floats(ITEM global const Step *step, global const float *weights, int width,
                          global const float *values, global float *out, int out_column, int out_stride) {
    size_t row = get_global_id(0), first = get_global_id(1) * OUTPUTS;
    weights += first * width;
    values += row * width;
    floats sums[OUTPUTS];
    UNROLL for (int o = 0; o < OUTPUTS; o++) sums[o] = 0.0f;
    for (int i = 0; i < width; i += LANES) {
        UNROLL for (int o = 0; o < OUTPUTS; o++)
            sums[o] = fma(AT(weights + o * width + i), AT(values + i), sums[o]);
    }
    out += row * out_stride + out_column + first;
    UNROLL for (int o = 0; o < OUTPUTS; o++) out[o] = sum_floats(sums[o]);
}
