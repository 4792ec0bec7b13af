// Causal paged attention. The host defines HEAD, SHARING (query heads per KV head), SPLITS and
// ATTENTION_ROWS.
//
// Split s reduces pages s, s + SPLITS, ... in order, and the splits merge in order. So the sums
// depend on absolute positions alone, and the scratch memory not at all on the context's length.

// One KV head of one page. Keys are transposed, so a vector of scores is many tokens. At 4 bits a byte
// holds two neighbouring channels of a key, or two channels of a value that lie a vector apart.
typedef struct {
#if KV_CODED
    uchar keys[KV_BYTES(HEAD)][PAGE];
    uchar values[PAGE][KV_BYTES(HEAD)];
    float key_scales[PAGE], value_scales[PAGE];
#else
    ushort keys[HEAD][PAGE];
    ushort values[PAGE][HEAD];
#endif
} Page;

#if KV_CODED

#define IN_A_BYTE (8 / KV_BITS)
// At 4 bits, `part` 0 is each byte's low nibble, and 1 its high one.
INLINE floats load_codes(global const uchar *from, int part) {
    ints codes = WIDE(convert_int)(*(global const WIDE(uchar) *)from);
    return to_floats(KV_BITS == 8 ? codes : part ? codes >> 4 : codes & 15) - KV_MIDDLE;
}
#define KEYS(page, channel, first_token) \
    load_codes((page)->keys[(uint)(channel) / IN_A_BYTE] + (first_token), (uint)(channel) % IN_A_BYTE)
#define VALUES(page, token, first_channel, v) \
    load_codes((page)->values[token] + (uint)(first_channel) / IN_A_BYTE + (v) / IN_A_BYTE * LANES, v)

// Rotates and quantizes a head in place, and returns its scale.
INLINE float encode_head(global float *head) {
    hadamard(head, HEAD, KV_TURN);
    float largest = largest_size(head, HEAD);
    for (int i = 0; i < HEAD; i += LANES)
        *(global ints *)(head + i) =
            as_ints(fma(AT(head + i), (floats)kv_inverse(largest), (floats)KV_MIDDLE) + ROUNDER) & 0xff;
    return largest / KV_MIDDLE;
}

INLINE void store_token(global Page *page, int token, global float *key, global float *value) {
    page->key_scales[token] = encode_head(key);
    page->value_scales[token] = encode_head(value);
    global const int *keys = (global const int *)key, *values = (global const int *)value;
    for (int i = 0; i < KV_BYTES(HEAD); i++) {
        int low = i + i / LANES * LANES;  // the channel in a value's low nibble; see Page
        page->keys[i][token] = KV_BITS == 8 ? keys[i] : keys[2 * i] | keys[2 * i + 1] << 4;
        page->values[token][i] = KV_BITS == 8 ? values[i] : values[low] | values[low + LANES] << 4;
    }
}

#else

#define KEYS(page, channel, first_token) load_halves((page)->keys[channel] + (first_token))
#define VALUES(page, token, first_channel, v) load_halves((page)->values[token] + (first_channel) + (v) * LANES)

INLINE void store_token(global Page *page, int token, global float *key, global float *value) {
    for (int i = 0; i < HEAD / 8; i++) {
        ushort halves[8] __attribute__((aligned(16)));
        vstore_half8_rte(vload8(i, key), 0, (half *)halves);
        for (int j = 0; j < 8; j++) page->keys[8 * i + j][token] = halves[j];
        vstore_half8_rte(vload8(i, value), i, (global half *)page->values[token]);
    }
}

#endif

// The running state of an online softmax. Its sums are relative to the largest score so far.
typedef struct {
    float weighted[HEAD];
    float largest, total, padding[14];
} Partial;

// QK norm, if the model has it, then RoPE.
INLINE void position_head(global float *head, global const float *weights, float epsilon,
                          global const float2 *angles, int pairs) {
    if (weights) {
        float factor = inverse_rms(head, HEAD, epsilon);
        for (int i = 0; i < HEAD; i += LANES) AT(head + i) = AT(head + i) * factor * AT(weights + i);
    }
    for (int i = 0; i < pairs; i++) {
        float first = head[i], second = head[pairs + i];
        head[i] = fma(first, angles[i].x, -(second * angles[i].y));
        head[pairs + i] = fma(first, angles[i].y, second * angles[i].x);
    }
}

// A work-item takes one KV head of one row. It updates the queries in place, and stores the key and value.
// `query_step` is the distance between query heads, which may each be followed by a gate.
kernel void store_kv(global const Step *step, global float *projected, int stride, int query_step,
                     int key_column, int value_column, global const float *query_norm,
                     global const float *key_norm, float epsilon, global const float2 *angles,
                     int pairs, global Page *pages) {
    size_t index = get_global_id(0), kv_head = get_global_id(1), kv_heads = get_global_size(1);
    projected += index * stride;
    angles += index * pairs;
    for (int q = 0; q < SHARING; q++) {
        global float *query = projected + (kv_head * SHARING + q) * query_step;
        position_head(query, query_norm, epsilon, angles, pairs);
        if (KV_CODED) hadamard(query, HEAD, KV_TURN);
    }
    global float *key = projected + key_column + kv_head * HEAD;
    position_head(key, key_norm, epsilon, angles, pairs);
    Row row = step_row(step, index);
    store_token(pages + step_page(step, row, row.position / PAGE) * kv_heads + kv_head, row.position % PAGE,
                key, projected + value_column + kv_head * HEAD);
}

#define EACH_QUERY UNROLL for (int q = 0; q < SHARING; q++)
#define BOTH UNROLL for (int v = 0; v < 2; v++)
#define PAGE_VECTORS (PAGE / LANES)

// Adds a page's first `tokens` to the softmaxes of the queries that share it.
INLINE void attend_page(global const Page *page, int tokens, global const float *queries,
                        int query_step, global Partial *partials) {
    union { floats vectors[PAGE_VECTORS]; float each[PAGE]; } scores[SHARING];
    floats sums[SHARING][2];
    for (int vector = 0; vector < PAGE_VECTORS; vector += 2) {
        EACH_QUERY BOTH sums[q][v] = 0.0f;
        for (int pair = 0; pair < HEAD; pair += 2) {
            UNROLL for (int i = 0; i < 2; i++) {
                floats keys[2];
                BOTH keys[v] = KEYS(page, pair | i, (vector + v) * LANES);
                EACH_QUERY BOTH sums[q][v] = fma(keys[v], (floats)queries[q * query_step + pair + i], sums[q][v]);
            }
        }
#if KV_CODED
        EACH_QUERY BOTH sums[q][v] *= AT(page->key_scales + (vector + v) * LANES);
#endif
        // The rest of the page holds later tokens, or whatever its last owner left.
        EACH_QUERY BOTH scores[q].vectors[vector + v] = LANE_INDEXES + (vector + v) * LANES < tokens
            ? sums[q][v] * (1.0f / sqrt((float)HEAD)) : (floats)-INFINITY;
    }

    float rescales[SHARING];
    for (int q = 0; q < SHARING; q++) {
        floats *vectors = scores[q].vectors;
        floats peaks = partials[q].largest, total = 0.0f;
        UNROLL for (int v = 0; v < PAGE_VECTORS; v++) peaks = LARGER(vectors[v], peaks);
        float largest = max_floats(peaks);
        UNROLL for (int v = 0; v < PAGE_VECTORS; v++) total += vectors[v] = exponential(vectors[v] - largest);
        rescales[q] = exponential((floats)(partials[q].largest - largest)).s0;
        partials[q].largest = largest;
        partials[q].total = fma(partials[q].total, rescales[q], sum_floats(total));
#if KV_CODED
        UNROLL for (int v = 0; v < PAGE_VECTORS; v++) vectors[v] *= AT(page->value_scales + v * LANES);
#endif
    }

    for (int i = 0; i < HEAD; i += 2 * LANES) {
        EACH_QUERY BOTH sums[q][v] = AT(partials[q].weighted + i + v * LANES) * rescales[q];
        for (int token = 0; token < tokens; token++) {
            floats values[2];
            BOTH values[v] = VALUES(page, token, i, v);
            EACH_QUERY BOTH sums[q][v] = fma(values[v], (floats)scores[q].each[token], sums[q][v]);
        }
        EACH_QUERY BOTH AT(partials[q].weighted + i + v * LANES) = sums[q][v];
    }
}

// A work-item takes one split of one KV head for ATTENTION_ROWS rows, page by page, so that
// neighbouring rows of a prompt find the page in the cache.
kernel void attend(global const Step *step, global const float *projected, int stride,
                   int query_step, global const Page *pages, global Partial *partials) {
    int first = get_global_id(0) * ATTENTION_ROWS, end = min(first + ATTENTION_ROWS, step->rows);
    int split = get_global_id(1) % SPLITS;
    size_t kv_head = get_global_id(1) / SPLITS, kv_heads = get_global_size(1) / SPLITS;
    int last_position = 0;
    for (int index = first; index < end; index++)
        last_position = max(last_position, step_row(step, index).position);

    for (int page = split; page * PAGE <= last_position; page += SPLITS) {
        for (size_t index = first; index < end; index++) {
            Row row = step_row(step, index);
            int tokens = min(PAGE, row.position + 1 - page * PAGE);
            if (tokens <= 0) continue;
            global Partial *own = partials + ((index * SPLITS + split) * kv_heads + kv_head) * SHARING;
            for (int q = 0; page == split && q < SHARING; q++) {
                for (int i = 0; i < HEAD; i += LANES) AT(own[q].weighted + i) = 0.0f;
                own[q].largest = -INFINITY;
                own[q].total = 0.0f;
            }
            attend_page(pages + step_page(step, row, page) * kv_heads + kv_head, tokens,
                        projected + index * stride + kv_head * SHARING * query_step, query_step, own);
        }
    }
}

// Merges a row's splits, and applies each head's gate if it has one.
kernel void merge_heads(global const Step *step, global const Partial *partials, int heads,
                        global const float *projected, int stride, int query_step,
                        global float *merged, FEED_PARAMETERS) {
    size_t index = get_global_id(0);
    int splits = min(SPLITS, step_row(step, index).position / PAGE + 1);
    merged += index * heads * HEAD;
    for (int head = 0; head < heads; head++) {
        global const Partial *own = partials + index * SPLITS * heads + head;
        float largest = -INFINITY, total = 0.0f, weights[SPLITS];
        for (int s = 0; s < splits; s++) largest = LARGER(own[s * heads].largest, largest);
        for (int s = 0; s < splits; s++) {
            weights[s] = exponential((floats)(own[s * heads].largest - largest)).s0;
            total = fma(weights[s], own[s * heads].total, total);
        }
        global float *to = merged + head * HEAD;
        for (int i = 0; i < HEAD; i += LANES) {
            floats sum = 0.0f;
            for (int s = 0; s < splits; s++) sum = fma(AT(own[s * heads].weighted + i), (floats)weights[s], sum);
            AT(to + i) = sum / total;
        }
        if (KV_CODED) hadamard(to, HEAD, KV_TURN);
        global const float *gate = projected + index * stride + head * query_step + HEAD;
        for (int i = 0; query_step > HEAD && i < HEAD; i += LANES) AT(to + i) *= sigmoid(AT(gate + i));
    }
    feed(merged, OWN_PART(heads * HEAD), FEED_ARGUMENTS);
}
