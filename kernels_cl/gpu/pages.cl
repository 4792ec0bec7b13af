// What the attention kernels share. The host defines HEAD, SHARING (query heads a KV head), SPLITS,
// SHORT_SPAN and MEDIUM_SPAN.
//
// Split s reduces pages s, s + SPLITS, ... in order, and the splits are folded together in order.
// Each row of a short span keeps all its splits, so that they can be made side by side and folded
// later; so does a step's first span, its read, up to MEDIUM_SPAN. A longer one has rows enough to
// fill the device, and folds each split as it is made.

// One KV head of one page, in halves. Neighbouring work-items read neighbouring 16 bytes of both.
typedef struct {
    ushort keys[HEAD / 8][PAGE][8];
    ushort values[PAGE][HEAD];
} Page;

// A softmax under way: its sums are all relative to the largest score so far.
typedef struct {
    float weighted[HEAD];
    float largest, total, padding[14];
} Partial;

INLINE bool keeps_splits(Span span, int span_index) {
    return span.rows <= (span_index ? SHORT_SPAN : MEDIUM_SPAN);
}

INLINE size_t first_place(global const Step *step, Span span, int span_index, int row_in_span) {
    if (!keeps_splits(span, span_index)) return span.first_row + row_in_span;
    int before = span_index ? MEDIUM_SPAN + (span_index - 1) * SHORT_SPAN : 0;
    return step->rows + (before + row_in_span) * SPLITS;
}

INLINE float fade(float from, float to) { return from == to ? 1.0f : exp(from - to); }

// Folds another softmax into (`largest`, `total`), and returns the factors for their two sums.
INLINE float2 fold(float *largest, float *total, float other_largest, float other_total) {
    float both = fmax(*largest, other_largest);
    float2 factors = (float2)(fade(*largest, both), fade(other_largest, both));
    *largest = both;
    *total = fma(other_total, factors.y, *total * factors.x);
    return factors;
}
