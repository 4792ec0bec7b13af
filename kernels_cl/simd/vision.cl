// The image encoder's kernels between its products, one work-item for each row.
// `residual` has a row for each of the image's patches, and the other buffers for each of the step's.

kernel void place_patches(global const Step *step, global const float *table, int side, int width,
                          global float *residual) {
    Row row = step_row(step, get_global_id(0));
    residual += (size_t)row.token * width;
    for (int i = 0; i < width; i += 4) *(global float4 *)(residual + i) = position_quad(step, row, table + i, side, width);
}

// First adds a product's result and its bias to the residual, unless `update` is null.
kernel void layer_norm(global const Step *step, global float *residual, int width, global const float *update,
                       global const float *update_bias, global const float *weights, global const float *bias,
                       float epsilon, global float *normed, FEED_PARAMETERS) {
    size_t index = get_global_id(0);
    residual += (size_t)step_row(step, index).token * width;
    normed += index * width;
    floats sum = 0.0f;
    for (int i = 0; i < width; i += LANES) {
        if (update) AT(residual + i) += AT(update + index * width + i) + AT(update_bias + i);
        sum += AT(residual + i);
    }
    float mean = sum_floats(sum) / width;
    for (int i = 0; i < width; i += LANES) AT(normed + i) = AT(residual + i) - mean;
    float factor = inverse_rms(normed, width, epsilon);
    for (int i = 0; i < width; i += LANES) AT(normed + i) = fma(AT(normed + i) * factor, AT(weights + i), AT(bias + i));
    feed(normed, OWN_PART(width), FEED_ARGUMENTS);
}

kernel void gelu(global float *values, int width, global const float *bias, FEED_PARAMETERS) {
    values += get_global_id(0) * width;
    for (int i = 0; i < width; i += LANES) {
        floats x = AT(values + i) + AT(bias + i);
        AT(values + i) = x * sigmoid(GELU_GATE(x));
    }
    feed(values, OWN_PART(width), FEED_ARGUMENTS);
}

kernel void add_bias(global float *values, int width, global const float *bias) {
    values += get_global_id(0) * width;
    for (int i = 0; i < width; i += LANES) AT(values + i) += AT(bias + i);
}
