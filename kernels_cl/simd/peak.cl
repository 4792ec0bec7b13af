// Multiplies in registers and does nothing else: the floor for the time of arithmetic. For x86 only.
// The host defines CHAINS, enough independent sums to keep the multipliers busy.

#define EACH_CHAIN UNROLL for (int c = 0; c < CHAINS; c++)
// Hides a value from the compiler, which would otherwise multiply once, outside the loop.
#define FORGET(value) __asm__ volatile("" : "+v"(value))

kernel void multiply_bytes(int rounds, global ints *sink) {
    Sum sums[CHAINS];
    uints codes = 0x01020001u;
    ints quad = rounds, total = 0;
    EACH_CHAIN sums[c] = sum_start(0);
    for (int i = 0; i < rounds; i++) EACH_CHAIN {
        FORGET(codes);
#if BYTE_TABLES && defined(VBMI)
        sums[c] = sum_add(sums[c], permute_bytes(as_uint16(quad), codes), quad);
#elif BYTE_TABLES
        sums[c] = sum_add(sums[c], zip_first_bytes(shuffle_bytes(as_uint8(quad), codes), codes), quad);
#else
        sums[c] = sum_add(sums[c], codes, quad);
#endif
    }
    EACH_CHAIN total += sum_total(sums[c]);
    sink[get_global_id(0)] = total;
}

kernel void multiply_floats(int rounds, global floats *sink) {
    floats sums[CHAINS], factor = 0.5f, total = 0.0f;
    EACH_CHAIN sums[c] = 0.0f;
    for (int i = 0; i < rounds; i++) EACH_CHAIN {
        FORGET(factor);
        sums[c] = fma(factor, factor, sums[c]);
    }
    EACH_CHAIN total += sums[c];
    sink[get_global_id(0)] = total;
}
