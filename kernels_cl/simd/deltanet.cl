// Gated DeltaNet. The host defines HEAD, TAPS (the convolution's size) and STATE_COLUMNS.
// A row of `mixed` is the query heads, the key heads, then the value heads. A span that starts at
// position 0 takes its slot as empty, whatever was left there.

// A work-item runs one head's channels down one span: convolution, SiLU, and L2 norm for
// queries and keys. `taps` and a slot's `history` are [tap][channel].
kernel void convolve(ITEM global const Step *step, global const float *projected, int stride,
                     global const float *taps, global float *history, int key_heads, float epsilon,
                     global float *mixed) {
    int head = get_global_id(0), channels = get_global_size(0) * HEAD;
    Span span = step_span(step, get_global_id(1));
    bool fresh = step_row(step, span.first_row).position == 0;
    projected += (size_t)span.first_row * stride + head * HEAD;
    mixed += (size_t)span.first_row * channels + head * HEAD;
    history += ((size_t)span.slot + 1) * (TAPS - 1) * channels + head * HEAD;  // as rows before 0
    taps += head * HEAD;
#define INPUT(at) ((at) >= 0 ? AT(projected + (at) * stride + i) : fresh ? (floats)0.0f : AT(history + (at) * channels + i))
    for (int row = 0; row < span.rows; row++, mixed += channels) {
        for (int i = 0; i < HEAD; i += LANES) {
            floats sum = 0.0f;
            UNROLL for (int tap = 0; tap < TAPS; tap++)
                sum = fma(AT(taps + tap * channels + i), INPUT(row + tap - (TAPS - 1)), sum);
            AT(mixed + i) = silu(sum);
        }
        if (head < 2 * key_heads) {
            float factor = 1.0f / sqrt(sum_of_squares(mixed, HEAD) + epsilon);
            for (int i = 0; i < HEAD; i += LANES) AT(mixed + i) *= factor;
        }
    }
    for (int back = 1 - TAPS; back < 0; back++)
        for (int i = 0; i < HEAD; i += LANES) AT(history + back * channels + i) = INPUT(span.certain + back);
}

#define COLUMN_VECTORS (STATE_COLUMNS / LANES)
#define EACH_COLUMN UNROLL for (int c = 0; c < COLUMN_VECTORS; c++)

// The delta rule, token by token. A head's state is [key][value]. Its value columns are independent,
// so a work-item owns STATE_COLUMNS of them, stored together, for a whole span.
// Drafted rows update a copy of the state in `trial`, so that the slot is unchanged if they are wrong.
kernel void recur(ITEM global const Step *step, global const float *mixed, int key_heads,
                  global const float *projected, int stride, int alpha_column, int beta_column,
                  global const float *decay_rates, global const float *alpha_biases,
                  global floats *state, global floats *trial, global float *recalled) {
    int column = get_global_id(0) * STATE_COLUMNS, columns = get_global_size(0) * STATE_COLUMNS;
    int head = column / HEAD;
    Span span = step_span(step, get_global_id(1));
    state += ((size_t)span.slot * columns + column) * HEAD / LANES;
    if (step_row(step, span.first_row).position == 0)
        for (int i = 0; i < HEAD * COLUMN_VECTORS; i++) state[i] = 0.0f;

    for (size_t row = span.first_row; row < span.first_row + span.rows; row++) {
        global const float *inputs = mixed + row * (2 * key_heads * HEAD + columns);
        global const float *query = inputs + head % key_heads * HEAD;
        global const float *key = query + key_heads * HEAD;
        global const float *value = inputs + 2 * key_heads * HEAD + column;
        float alpha = projected[row * stride + alpha_column + head] + alpha_biases[head];
        float decay = exp(decay_rates[head] * (alpha > 20.0f ? alpha : log1p(exp(alpha))));
        float beta = 1.0f / (1.0f + exp(-projected[row * stride + beta_column + head]));

        global floats *next = row < span.first_row + span.certain ? state
                              : trial + (get_global_id(1) * columns + column) * HEAD / LANES;
        floats change[COLUMN_VECTORS], answer[COLUMN_VECTORS];
        EACH_COLUMN change[c] = answer[c] = 0.0f;
        for (int k = 0; k < HEAD; k++) {
            EACH_COLUMN change[c] = fma(state[k * COLUMN_VECTORS + c], (floats)key[k], change[c]);
        }
        EACH_COLUMN change[c] = fma(change[c], (floats)-decay, AT(value + c * LANES)) * beta;
        for (int k = 0; k < HEAD; k++) {
            float key_k = key[k], query_k = query[k];
            EACH_COLUMN {
                floats cell = fma(change[c], (floats)key_k, state[k * COLUMN_VECTORS + c] * decay);
                next[k * COLUMN_VECTORS + c] = cell;
                answer[c] = fma(cell, (floats)query_k, answer[c]);
            }
        }
        state = next;
        float scale = 1.0f / sqrt((float)HEAD);
        EACH_COLUMN AT(recalled + row * columns + column + c * LANES) = answer[c] * scale;
    }
}

// Norms and gates each head of a row. Heads are tiled over the key heads; with `groups` above 1
// they are written grouped by key head, as a rotated output matrix expects.
kernel void gate_heads(ITEM global const float *recalled, int heads, global const float *weights,
                       float epsilon, global const float *projected, int stride, int gate_column,
                       int groups, global float *gated, FEED_PARAMETERS) {
    size_t row = get_global_id(0);
    gated += row * heads * HEAD;
    Part part = OWN_PART(heads * HEAD);
    for (int place = part.start / HEAD; place * HEAD < part.end; place++) {
        int head = place % (heads / groups) * groups + place / (heads / groups);
        global const float *values = recalled + (row * heads + head) * HEAD;
        global const float *gate = projected + row * stride + gate_column + head * HEAD;
        global float *to = gated + place * HEAD;
        float factor = inverse_rms(values, HEAD, epsilon);
        // A part may begin or end within a head.
        for (int i = max(part.start - place * HEAD, 0); i < min(part.end - place * HEAD, HEAD); i += LANES)
            AT(to + i) = AT(values + i) * factor * AT(weights + i) * silu(AT(gate + i));
    }
    feed(gated, part, FEED_ARGUMENTS);
}
