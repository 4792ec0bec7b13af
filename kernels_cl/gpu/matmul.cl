// Tiles times quantised rows. Each output is built in one order: an exact integer sum a block,
// blocks in order within a group, then groups in order. So ROWS, TEAMS (in a work-group) and DEPTH
// can be tuned freely, and the two kernels give the same bits.

#define PARAMETERS                                                                              \
    global const Step *step, int outputs_only, global const Group *tiles, int width,            \
        global int *blocks, int mode, global float *out, int out_column, int out_stride, int tile_count
#define EACH_HALF_COLUMN UNROLL for (int c = 0; c < LANE_COLUMNS / 2; c++)
#define PARTNER (c + LANE_COLUMNS / 2)
#define BLOCK_STEP (ROWS == 1 ? 1 : SLAB)

// One group of one slab, before the weights' scales.
INLINE void group_sums(const Weights *weights, Inputs inputs, int slab, int group, int width,
                       float scaled[LANE_ROWS][LANE_COLUMNS]) {
    int at = (slab * (width / BLOCK) + group * (GROUP / BLOCK)) * BLOCK_STEP;
    inputs.quads += 8 * (uint)at, inputs.scales += (uint)at, inputs.minus_sums += (uint)at;
    UNROLL for (int block = 0; block < GROUP / BLOCK; block++) {
        int sums[LANE_ROWS][LANE_COLUMNS];
        block_sums(weights, block, inputs, block * BLOCK_STEP, sums);
        EACH_ROW {
            float scale = inputs.scales[block * BLOCK_STEP + LANE_ROW(r)];
            EACH_COLUMN scaled[r][c] = block ? fma((float)sums[r][c], scale, scaled[r][c]) : sums[r][c] * scale;
        }
    }
}

// A column of the tile's first half, and its partner in the second: under SWIGLU, gate and up.
INLINE void store(float first, float second, int mode, global float *row, int tile, int column) {
    if (mode == SWIGLU) {
        row[tile * TILE / 2 + column] = silu(first) * second;
    } else {
        row += tile * TILE + column;
        if (mode == ADD_TO) first += row[0], second += row[TILE / 2];
        row[0] = first, row[TILE / 2] = second;
    }
}

#ifdef FEW_ROWS

#define ROUND (TEAMS * DEPTH)
#define PAIRS ((ROWS * TILE / 2 + TEAMS * TEAM - 1) / (TEAMS * TEAM))
#define PAIR (p * TEAMS * TEAM + ITEM)
#define EACH_PAIR UNROLL for (int p = 0; p < PAIRS; p++) if (PAIR < ROWS * TILE / 2)

// Few rows are bound by memory, so a work-group's teams all read one tile, DEPTH groups each at a
// time. They leave each group's sums in local memory, to be added up in order.
kernel WORK_GROUP(TEAMS * TEAM) TEAM_KERNEL void matmul(PARAMETERS) {
    local float2 shared[ROUND][ROWS + 1][TILE / 2];  // as `store` pairs them; the extra row is the scales
    int slab = get_group_id(0), tile = get_group_id(1), groups = width / GROUP;
    int rows = outputs_only ? step->outputs : step->rows;
    Inputs inputs = inputs_in(blocks, rows, width);
    tiles += (size_t)tile * groups;
    float2 totals[PAIRS];
    EACH_PAIR totals[p] = 0.0f;
    for (int start = 0; start < groups; start += ROUND) {
        Weights weights[DEPTH];
        UNROLL for (int d = 0; d < DEPTH; d++) {
            uint offset = mul24(min(start + d * TEAMS + TEAM_INDEX, groups - 1), (int)sizeof(Group));
            load_weights((global const Group *)((global const char *)tiles + offset), &weights[d]);
        }
        MEET();
        UNROLL for (int d = 0; d < DEPTH; d++) {
            int place = d * TEAMS + TEAM_INDEX;
            float scaled[LANE_ROWS][LANE_COLUMNS];
            if (start + place < groups) group_sums(&weights[d], inputs, slab, start + place, width, scaled);
            else EACH_ROW EACH_COLUMN scaled[r][c] = 0.0f;
            EACH_HALF_COLUMN {
                int column = LANE_COLUMN + c * COLUMN_STEP;
                EACH_ROW shared[place][LANE_ROW(r)][column] = (float2)(scaled[r][c], scaled[r][PARTNER]);
                shared[place][ROWS][column] = (float2)(WEIGHT_SCALE(weights[d], c), WEIGHT_SCALE(weights[d], PARTNER));
            }
        }
        MEET();
        EACH_PAIR _Pragma("unroll 4") for (int place = 0; place < ROUND; place++) {
            int column = PAIR % (TILE / 2);
            totals[p] = fma(shared[place][PAIR / (TILE / 2)][column], shared[place][ROWS][column], totals[p]);
        }
    }
    EACH_PAIR {
        size_t row = slab * SLAB + PAIR / (TILE / 2);
        if (row < rows) store(totals[p].x, totals[p].y, mode, out + row * out_stride + out_column, tile, PAIR % (TILE / 2));
    }
}

#else

#define EACH_SLAB UNROLL for (int s = 0; s < ROWS / SLAB; s++)

// Many rows are bound by arithmetic. Each team has a tile of its own, in registers for all of the
// width; a work-group's teams take the same rows, and so find them in the cache.
kernel WORK_GROUP(TEAMS * TEAM) TEAM_KERNEL void matmul(PARAMETERS) {
    int slab = get_group_id(0) * (ROWS / SLAB), tile = get_group_id(1) * TEAMS + TEAM_INDEX;
    int rows = outputs_only ? step->outputs : step->rows, groups = width / GROUP;
    if (tile >= tile_count) return;
    Inputs inputs = inputs_in(blocks, rows, width);
    tiles += (size_t)tile * groups;
    float totals[ROWS / SLAB][LANE_ROWS][LANE_COLUMNS];
    EACH_SLAB EACH_ROW EACH_COLUMN totals[s][r][c] = 0.0f;
    for (int group = 0; group < groups; group++, tiles++) {
        Weights weights;
        load_weights(tiles, &weights);
        EACH_SLAB {
            float scaled[LANE_ROWS][LANE_COLUMNS];
            group_sums(&weights, inputs, slab + s, group, width, scaled);
            EACH_ROW EACH_COLUMN totals[s][r][c] = fma(scaled[r][c], WEIGHT_SCALE(weights, c), totals[s][r][c]);
        }
    }
    EACH_SLAB EACH_ROW {
        size_t row = (slab + s) * SLAB + LANE_ROW(r);
        EACH_HALF_COLUMN if (row < rows)
            store(totals[s][r][c], totals[s][r][PARTNER], mode, out + row * out_stride + out_column,
                  tile, LANE_COLUMN + c * COLUMN_STEP);
    }
}

#endif
