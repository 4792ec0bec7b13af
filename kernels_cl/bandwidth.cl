// Reads memory and does nothing else: the floor for the time of a decoded token.

typedef JOIN(uint, LANES) uints;

kernel void read_memory(global const uints *data, int vectors, global uints *sink) {
    size_t item = get_global_id(0);
#if CPU
    size_t step = 1;
    data += item * vectors;
#else
    size_t step = get_global_size(0);  // neighbouring work-items read neighbouring addresses
    data += item;
#endif
    uints mixed = 0;
    for (int i = 0; i < vectors; i++) {
        fetch_ahead(data + i, 1);
        mixed ^= data[i * step];
    }
    sink[item] = mixed;
}
