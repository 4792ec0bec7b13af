// How a team shares a tile's outputs for ROWS rows. One of dot.cl, xmx.cl and mma.cl follows, and
// says which cells of a slab a lane owns.

#if ROWS < SLAB
#define SLAB_ROWS ROWS
#else
#define SLAB_ROWS SLAB
#endif
#define LANE_COLUMNS (TILE / COLUMN_STEP)
#define EACH_ROW UNROLL for (int r = 0; r < LANE_ROWS; r++)
#define EACH_COLUMN UNROLL for (int c = 0; c < LANE_COLUMNS; c++)
