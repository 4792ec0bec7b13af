// Kernels that feed a product run a work-group for each RUN values of a row: they make the values,
// rotate them and quantise them without leaving the chip. A work-item has every FEEDERS-th quad.

#define FEEDERS 256
#define PASSES (RUN / 4 / FEEDERS)
#define EACH_PASS UNROLL for (int pass = 0; pass < PASSES; pass++)
#define OWN_QUAD (pass * FEEDERS + ITEM)
#define OWN_COLUMN ((int)get_group_id(0) * RUN + 4 * OWN_QUAD)
#define FEED_LOCALS local float4 shared[RUN / 4]; float4 own[PASSES]
// A `rotation` of 0 means none.
#define FEED_PARAMETERS \
    int rotation, global const float *signs, global float *rotated, global int *blocks
#define FEED(width) feed(own, width, rotation, signs, blocks, shared)

INLINE float4 hadamard_within(float4 v, int size) {
    v *= 1.0f / sqrt((float)size);
    v = fma(v, (float4)(1, -1, 1, -1), v.s1032);
    return fma(v, (float4)(1, 1, -1, -1), v.s2301);
}

// The normalised Walsh-Hadamard transform of each `size` values; a size of 0 leaves them.
INLINE void hadamard(float4 own[PASSES], int size, local float4 *shared) {
    EACH_PASS if (size) own[pass] = hadamard_within(own[pass], size);
    for (int gap = 1; gap < size / 4; gap *= 2) {
        EACH_PASS shared[OWN_QUAD] = own[pass];
        MEET();
        EACH_PASS own[pass] = fma(own[pass], (float4)(OWN_QUAD & gap ? -1.0f : 1.0f), shared[OWN_QUAD ^ gap]);
        MEET();
    }
}

INLINE void feed(float4 own[PASSES], int width, int rotation, global const float *signs,
                 global int *blocks, local float4 *shared) {
    EACH_PASS if (rotation && OWN_COLUMN < width) own[pass] *= QUAD(signs + OWN_COLUMN);
    hadamard(own, rotation, shared);
    int row = get_group_id(1), rows = get_num_groups(1);
    Inputs inputs = inputs_in(blocks, rows, width);
    local int4 *peaks = (local int4 *)shared;
    EACH_PASS {
        // Compared as integers, a NaN is the largest, and so reaches the logits.
        int4 sizes = as_int4(own[pass]) & 0x7fffffff;
        ((local int *)peaks)[ITEM] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
        MEET();
        sizes = max(peaks[ITEM / 8 * 2], peaks[ITEM / 8 * 2 + 1]);
        MEET();
        float largest = as_float(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
        float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
        float4 rounded = fma(own[pass], (float4)inverse, (float4)ROUNDER);
#ifndef XMX
        float sum = team_sum(sum4(rounded - ROUNDER), 8, shared);
#endif
        int block = OWN_COLUMN / BLOCK;
        if (rows > 1) block = (row / SLAB * (width / BLOCK) + block) * SLAB + row % SLAB;
        if (OWN_COLUMN < width) {
            inputs.quads[block * 8 + ITEM % 8] = as_int(convert_char4(as_int4(rounded) - as_int(ROUNDER)));
            if (ITEM % 8 == 0) {
                inputs.scales[block] = largest / 127.0f;
#ifndef XMX
                inputs.minus_sums[block] = -(int)sum;
#endif
            }
        }
    }
}
