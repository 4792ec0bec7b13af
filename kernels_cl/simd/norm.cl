// Kernels between the products. feed.cl says how their work is divided.

// Every part reads the whole row, so `normed` must not be `residual`.
kernel void norm(ITEM global const float *residual, int width, global const float *weights,
                 float epsilon, global float *normed, FEED_PARAMETERS) {
    residual += get_global_id(0) * width;
    normed += get_global_id(0) * width;
    float factor = inverse_rms(residual, width, epsilon);
    Part part = OWN_PART(width);
    for (int i = part.start; i < part.end; i += LANES) AT(normed + i) = AT(residual + i) * factor * AT(weights + i);
    feed(normed, part, FEED_ARGUMENTS);
}

kernel void quantize(ITEM global const float *values, int width, FEED_PARAMETERS) {
    feed(values + get_global_id(0) * width, OWN_PART(width), FEED_ARGUMENTS);
}

// After the last layer's attention, only the rows that want logits matter.
kernel void gather_outputs(ITEM global const Step *step, global const float *residual, int width,
                           global float *gathered) {
    residual += (size_t)STEP_LIST(int, step, step->outputs_at)[get_global_id(0)] * width;
    gathered += get_global_id(0) * width;
    for (int i = 0; i < width; i += LANES) AT(gathered + i) = AT(residual + i);
}
