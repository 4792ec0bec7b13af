// Starts each row: its token's embedding, and the cosines and sines of its position.

kernel void embed(global const Step *step, global const Group *tiles, int width, int rotation,
                  global const float *signs, global float *residual, int pairs,
                  global const ulong *turns, float magnitude, global float2 *angles) {
    size_t index = get_global_id(0);
    Row row = step_row(step, index);
    global float *values = residual + index * width;
    global const Group *group = tiles + (size_t)(row.token / TILE) * (width / GROUP);
    int lane = row.token % TILE;
    for (int start = 0; start < width; start += GROUP, group++) {
        float scale = vload_half(lane, (global const half *)group->scales);
        for (int quad = 0; quad < GROUP / 4; quad++) {
            uchar4 codes = as_uchar4(CODES(group->words[quad / PLANES][lane], quad % PLANES));
            vstore4((convert_float4(codes) - ZERO_CODE) * scale, quad, values + start);
        }
    }
    if (rotation) {
        hadamard(values, width, rotation);
        for (int i = 0; i < width; i += LANES) AT(values + i) *= AT(signs + i);
    }
    // `turns` is each pair's advance a position in 2^-64 of a circle. The product wraps exactly,
    // where a float angle would be off by a hundredth of a radian at the end of the context.
    for (int pair = 0; pair < pairs; pair++) {
        float angle = as_int((uint)(turns[pair] * row.position >> 32)) * (M_PI_F * 0x1p-31f);
        angles[index * pairs + pair] = (float2)(cos(angle), sin(angle)) * magnitude;
    }
}
