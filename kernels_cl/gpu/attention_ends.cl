// What comes before and after attention itself.

#define ITEMS (HEAD / 4)

// A work-group readies one head of one row: norm, if the model has one, then RoPE. A query stays in
// place; a key goes into the page, with its value. `query_step` is the distance between query heads.
kernel WORK_GROUP(ITEMS) void store_kv(global const Step *step, global float *projected, int stride,
                                       int query_step, int key_column, int value_column,
                                       global const float *query_norm, global const float *key_norm,
                                       float epsilon, global const float2 *angles, int pairs,
                                       global Page *pages) {
    local float4 shared[ITEMS];
    size_t index = get_group_id(2), kv_head = get_group_id(1), kv_heads = get_num_groups(1);
    bool is_key = get_group_id(0) == SHARING;
    projected += index * stride + 4 * ITEM;
    global float *own = projected + (is_key ? key_column + kv_head * HEAD : (kv_head * SHARING + get_group_id(0)) * query_step);
    global const float *weights = is_key ? key_norm : query_norm;
    union { float4 all; float each[4]; } values = {QUAD(own)};
    float factor = 1.0f / sqrt(team_sum(sum4(values.all * values.all), ITEMS, shared) / HEAD + epsilon);
    if (weights) values.all = values.all * factor * QUAD(weights + 4 * ITEM);
    shared[ITEM] = values.all;
    MEET();
    UNROLL for (int j = 0; j < 4; j++) {
        int i = 4 * ITEM + j;
        if (i < 2 * pairs) {
            float2 angle = angles[index * pairs + (i < pairs ? i : i - pairs)];
            float partner = i < pairs ? -((local float *)shared)[i + pairs] : ((local float *)shared)[i - pairs];
            values.each[j] = fma(values.each[j], angle.x, partner * angle.y);
        }
    }
    if (is_key) {
        Row row = step_row(step, index);
        global Page *page = pages + step_page(step, row, row.position / PAGE) * kv_heads + kv_head;
        int token = row.position % PAGE;
        vstore_half4_rte(values.all, ITEM % 2, (global half *)page->keys[ITEM / 2][token]);
        vstore_half4_rte(QUAD(projected + value_column + kv_head * HEAD), ITEM, (global half *)page->values[token]);
    } else {
        QUAD(own) = values.all;
    }
}

// Folds a row's splits if that is still to do, and applies each head's gate if it has one.
kernel WORK_GROUP(FEEDERS) void merge_heads(global const Step *step, global const Partial *partials, int heads,
                                            global const float *projected, int stride, int query_step,
                                            global float *merged, FEED_PARAMETERS) {
    FEED_LOCALS;
    size_t index = get_group_id(1);
    Row row = step_row(step, index);
    Span span = step_span(step, row.span);
    int splits = keeps_splits(span, row.span) ? min(SPLITS, row.position / PAGE + 1) : 1;
    partials += first_place(step, span, row.span, index - span.first_row) * heads;
    EACH_PASS {
        int head = min(OWN_COLUMN / HEAD, heads - 1), within = OWN_COLUMN % HEAD;
        float largest = partials[head].largest, total = partials[head].total;
        float4 sum = QUAD(partials[head].weighted + within);
        for (int split = 1; split < splits; split++) {
            global const Partial *other = partials + split * heads + head;
            float2 factors = fold(&largest, &total, other->largest, other->total);
            sum = fma(QUAD(other->weighted + within), (float4)factors.y, sum * factors.x);
        }
        own[pass] = sum / total;
        if (query_step > HEAD) own[pass] *= sigmoid(QUAD(projected + index * stride + head * query_step + HEAD + within));
    }
    FEED(heads * HEAD);
}
