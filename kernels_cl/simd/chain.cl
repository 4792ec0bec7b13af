// Runs several kernels in one launch. Between launches a driver's threads go to sleep, and waking them
// took an eighth of a decoded token's time.
//
// There is a work-item for each core, a *worker*. For each link of the chain, a worker takes that kernel's
// work-items until none are left, and then spins until the other workers have finished theirs. It only ever
// waits for work that is under way, so the driver may start the workers in any order, or one at a time.

// bonsai/kernels/simd_chain.py writes these.
enum { NORM, QUANTIZE, GATHER_OUTPUTS, MATMUL, MATMUL_FLOATS, CONVOLVE, RECUR, GATE_HEADS };
typedef union { ulong address; int whole; float real; } Argument;
typedef struct {
    ulong arguments;  // their address
    int size[2];
    short kernel_index, is_last;
    int taken, done;  // work-items
    int workers_gone;  // only the first link's is used
} Link;

// A worker takes this share of a fair share of what is left. Long runs of items read memory in order, and
// the short ones at the end let slow and fast cores finish together.
#define RUNS_A_SHARE 4
// A longer wait means that a worker has lost its core. The others then leave the chain to it, and free theirs.
#define PATIENCE_MS 2

#define P(index) ((global void *)arguments[index].address)
#define I(index) arguments[index].whole
#define F(index) arguments[index].real
#define FED(index) I(index), P(index + 1), P(index + 2), P(index + 3)

INLINE void run_item(int kernel_index, Item item, global const Argument *arguments) {
    switch (kernel_index) {
    case NORM: norm(item, P(0), I(1), P(2), F(3), P(4), FED(5)); break;
    case QUANTIZE: quantize(item, P(0), I(1), FED(2)); break;
    case GATHER_OUTPUTS: gather_outputs(item, P(0), P(1), I(2), P(3)); break;
    case MATMUL: matmul(item, P(0), I(1), P(2), I(3), P(4), I(5), P(6), I(7), I(8), I(9)); break;
    case MATMUL_FLOATS: matmul_floats(item, P(0), P(1), I(2), P(3), P(4), I(5), I(6)); break;
#ifdef TAPS
    case CONVOLVE: convolve(item, P(0), P(1), I(2), P(3), P(4), I(5), F(6), P(7)); break;
    case RECUR: recur(item, P(0), P(1), I(2), P(3), I(4), I(5), I(6), P(7), P(8), P(9), P(10), P(11)); break;
    case GATE_HEADS: gate_heads(item, P(0), I(1), P(2), F(3), P(4), I(5), I(6), I(7), P(8), FED(9)); break;
#endif
    }
}

INLINE int read_count(global int *count) { return __atomic_load_n(count, __ATOMIC_ACQUIRE); }
INLINE int add_to_count(global int *count, int more) { return __atomic_fetch_add(count, more, __ATOMIC_ACQ_REL); }

INLINE void run_share(global Link *link, int workers) {
    Item item = {.size = {link->size[0], link->size[1]}};
    int items = link->size[0] * link->size[1];
    for (int left; (left = items - read_count(&link->taken)) > 0;) {
        int run = 1 + left / (RUNS_A_SHARE * workers);
        int first = add_to_count(&link->taken, run), end = min(first + run, items);
        if (first >= end) return;
        _Pragma("nounroll") for (uint index = first; index < end; index++) {
            item.id[0] = index % (uint)item.size[0], item.id[1] = index / (uint)item.size[0];
            run_item(link->kernel_index, item, (global const Argument *)link->arguments);
        }
        add_to_count(&link->done, end - first);
    }
}

// Whoever finishes the link's last item does not wait, so one worker always goes on.
INLINE bool wait_for(global Link *link) {
    ulong start = clock_ticks();
    while (read_count(&link->done) < link->size[0] * link->size[1]) {
        if (clock_ticks() - start > PATIENCE_MS * ticks_a_ms()) return false;
        pause_core();
    }
    return true;
}

#undef get_global_id
#undef get_global_size

// The grid's second dimension is offset to the chain's first link.
LAUNCHED void chain(global Link *links) {
    global Link *first = links + get_global_id(1), *link = first;
    int workers = get_global_size(0);
    do run_share(link, workers);
    while (!link->is_last && wait_for(link++));

    // The last worker to go makes the chain ready for its next launch.
    if (add_to_count(&first->workers_gone, 1) < workers - 1) return;
    link = first;
    do link->taken = link->done = link->workers_gone = 0;
    while (!link++->is_last);
}
