// The KEPT (32) likeliest tokens of a row of logits, and its log-sum-exp, so that the row need not
// cross the bus. The best 32 tokens lie in the 32 bins of 32 with the best leaders, and those in the
// best 32 runs of 1,024: three rankings of at most 1,024 keys find them.

#define ITEMS 256
#define SPAN (KEPT * KEPT)

typedef struct { ulong leaders[KEPT], leader; float total, padding; } Run;
typedef struct { int ids[KEPT]; float logits[KEPT], log_total; } Likeliest;

// Keys are distinct, and order as the logits do, with the lower id ahead in a tie.
INLINE ulong key_of(global const float *logits, uint id, int vocabulary) {
    uint bits = id < vocabulary ? as_uint(logits[id]) : ~0u;
    return upsample(bits & 0x80000000u ? ~bits : bits | 0x80000000u, ~id);
}
INLINE uint id_of(ulong key) { return ~(uint)key; }
INLINE float logit_of(ulong key) {
    uint bits = key >> 32;
    return as_float(bits & 0x80000000u ? bits & 0x7fffffffu : ~bits);
}

kernel WORK_GROUP(ITEMS) void lead_runs(global const float *logits, int stride, int vocabulary, global Run *runs) {
    local ulong keys[ITEMS], leaders[KEPT];
    local float4 shared[ITEMS / 4];
    logits += get_group_id(1) * stride;
    global Run *run = runs + get_group_id(1) * get_num_groups(0) + get_group_id(0);
    uint first = 4 * get_global_id(0);
    ulong best = 0;
    UNROLL for (int i = 0; i < 4; i++) best = max(best, key_of(logits, first + i, vocabulary));
    keys[ITEM] = best;
    MEET();
    if (ITEM < KEPT) {
        ulong leader = 0;
        for (int i = 0; i < ITEMS / KEPT; i++) leader = max(leader, keys[ITEM * (ITEMS / KEPT) + i]);
        run->leaders[ITEM] = leaders[ITEM] = leader;
    }
    MEET();
    for (int i = 0; i < KEPT; i++) best = max(best, leaders[i]);
    float total = 0.0f;
    UNROLL for (int i = 0; i < 4; i++) if (first + i < vocabulary)
        total += isfinite(logits[first + i]) ? exp(logits[first + i] - logit_of(best)) : NAN;
    total = team_sum(total, ITEMS, shared);
    if (ITEM == 0) run->leader = best, run->total = total;
}

INLINE void keep_best(local const ulong *keys, int count, local ulong *best) {
    MEET();
    for (int i = ITEM; i < count; i += ITEMS) {
        ulong key = keys[i];
        int rank = 0;
        for (int other = 0; other < count; other++) rank += keys[other] > key;
        if (rank < KEPT) best[rank] = key;
    }
    MEET();
}

kernel WORK_GROUP(ITEMS) void pick_likeliest(global const float *logits, int stride, int vocabulary,
                                             global const Run *runs, global Likeliest *picked) {
    local ulong keys[SPAN], best[KEPT];
    local float4 shared[ITEMS / 4];
    int count = (vocabulary + SPAN - 1) / SPAN;
    logits += get_group_id(1) * stride;
    runs += get_group_id(1) * count;
    picked += get_group_id(1);

    for (int i = ITEM; i < count; i += ITEMS) keys[i] = runs[i].leader;
    keep_best(keys, count, best);
    float largest = logit_of(best[0]), total = 0.0f;
    for (int i = ITEM; i < count; i += ITEMS) total = fma(runs[i].total, exp(logit_of(runs[i].leader) - largest), total);
    total = team_sum(total, ITEMS, shared);

    count = min(count, KEPT) * KEPT;
    for (int i = ITEM; i < count; i += ITEMS) keys[i] = runs[id_of(best[i / KEPT]) / SPAN].leaders[i % KEPT];
    keep_best(keys, count, best);
    for (int i = ITEM; i < SPAN; i += ITEMS)
        keys[i] = key_of(logits, id_of(best[i / KEPT]) / KEPT * KEPT + i % KEPT, vocabulary);
    keep_best(keys, SPAN, best);
    if (ITEM < KEPT) picked->ids[ITEM] = id_of(best[ITEM]), picked->logits[ITEM] = logit_of(best[ITEM]);
    if (ITEM == 0) picked->log_total = largest + log(total);
}
