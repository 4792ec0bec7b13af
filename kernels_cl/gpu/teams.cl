// Opens the programs of the GPU sets. Apart from the products they use no sub-groups: a team is
// some consecutive work-items of a work-group, which meet through local memory.

#define WORK_GROUP(size) __attribute__((reqd_work_group_size(size, 1, 1)))
#define ITEM ((int)get_local_id(0))
#define MEET() barrier(CLK_LOCAL_MEM_FENCE)
// Buffers and their rows are aligned to whole quads.
#define QUAD(pointer) (*(global float4 *)(pointer))

INLINE float sum4(float4 v) { return (v.x + v.y) + (v.z + v.w); }
INLINE float max4(float4 v) { return fmax(fmax(v.x, v.y), fmax(v.z, v.w)); }
INLINE float4 sigmoid(float4 x) { return 1.0f / (1.0f + exp(-x)); }
INLINE float silu(float x) { return x / (1.0f + exp(-x)); }
INLINE float4 silu4(float4 x) { return x / (1.0f + exp(-x)); }

// The whole work-group must call it. `shared` has a float for each work-item.
INLINE float team_sum(float value, const int team, local float4 *shared) {
    ((local float *)shared)[ITEM] = value;
    MEET();
    float4 sum = 0.0f;
    for (int i = 0; i < team / 4; i++) sum += shared[ITEM / team * (team / 4) + i];
    MEET();
    return sum4(sum);
}
