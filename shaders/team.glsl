// The frame of the vector and cooperative-matrix kernels: everything but the arithmetic.
//
// A team is 32 invocations, one for each cell of a tile. It streams ROW_TILES rows of tiles through its registers and
// multiplies them by the run's tokens. A workgroup's teams divide rows, and steps of K too if the job says so.
//
// A team's sums are fragments of 16 rows by 8 tokens. Of each, lane 4g + c holds rows 2g and 2g + 1 of tokens 2c and
// 2c + 1, as vec4(row 0 token 0, row 0 token 1, row 1 token 0, row 1 token 1). That is how NVIDIA's accumulators lie.
#include "job.glsl"

layout(constant_id = 5) const uint SHARED_FRAGMENTS = 32;  // Room for adding up teams that divide K.

const uint TEAMS = gl_WorkGroupSize.x / LANES, TOKEN_TILES = (TOKENS + 7) / 8;
const bool TEAM_IS_SUBGROUP = SUBGROUP_SIZE == LANES;

uint team, team_k, teams_k, teams_m, first_row_tile;
uint64_t tile_rows[ROW_TILES];
vec2 ranges[ROW_TILES];

// What each kernel defines. A step that is not `live` is only there to keep the workgroup's barriers in line.
void begin_sums(uint step);
void multiply_step(uint step, uint next_step, bool live);
void end_sums();
vec4 fragment(uint row_tile, uint token_tile);
float code_divisor();

void team_barrier() {
  if (TEAM_IS_SUBGROUP) {
    subgroupBarrier();
  } else {
    barrier();
  }
}

void fetch_cell(uint cell, uint row_tile, uint step) { load_cell(cell, tile_rows[row_tile], step); }

// A kernel calls this as soon as it has decoded the last of its cells, to give the loads the most time.
void release_cells(uint next_step) {
  if (!DOUBLE_BUFFERED)
    UNROLLED(r, ROW_TILES) fetch_cell(r, r, next_step);
}

uint fragment_token(uint token_tile) { return 8 * token_tile + lane % 4 * 2; }
uint fragment_row(uint row_tile) { return (first_row_tile + row_tile) * TILE_ROWS + lane / 4 * 2; }

void find_share() {
  team = TEAM_IS_SUBGROUP ? gl_SubgroupID : invocation() / LANES;
  lane = TEAM_IS_SUBGROUP ? gl_SubgroupInvocationID : invocation() % LANES;
  const uint shift = SHARED_FRAGMENTS > 0 ? job.log2_teams_k : 0;
  teams_k = 1 << shift, teams_m = TEAMS >> shift;
  team_k = team & (teams_k - 1);
  first_row_tile = (gl_WorkGroupID.x * teams_m + (team >> shift)) * ROW_TILES;
  find_run();
  UNROLLED(r, ROW_TILES) tile_rows[r] = row_tile_address(first_row_tile + r);
}

// Teams take steps in turn, so that a workgroup reads one stretch of memory. Loads are written at the end of the loop
// because there the compiler cannot sink them towards their use.
void multiply() {
  const uint last = end_step - 1, start = first_step + team_k;
  UNROLLED(r, ROW_TILES) fetch_cell(r, r, min(start, last));
  UNROLLED(r, ROW_TILES) ranges[r] = row_ranges(fragment_row(r));
  if (DOUBLE_BUFFERED)
    UNROLLED(r, ROW_TILES) fetch_cell(ROW_TILES + r, r, min(start + teams_k, last));
  begin_sums(min(start, last));
  load_table(job.table);

  const uint stop = TEAM_IS_SUBGROUP ? end_step : end_step + team_k;
  [[dont_unroll]] for (uint step = start; step < stop; step += teams_k) {
    multiply_step(TEAM_IS_SUBGROUP ? step : min(step, last), min(step + teams_k, last),
                  TEAM_IS_SUBGROUP || step < end_step);
    if (DOUBLE_BUFFERED) {
      UNROLLED(r, ROW_TILES) copy_cell(r, ROW_TILES + r);
      UNROLLED(r, ROW_TILES) fetch_cell(ROW_TILES + r, r, min(step + 2 * teams_k, last));
    }
  }
  end_sums();
}

vec2 biases[ROW_TILES];

vec4 restored_fragment(uint r, uint t) {
  const vec4 sums = fragment(r, t);
  const vec2 tokens = vec2(token_ranges[fragment_token(t)], token_ranges[fragment_token(t) + 1]);
  return vec4(restore(sums.xz, ranges[r], tokens.x, code_divisor(), biases[r]),
              restore(sums.yw, ranges[r], tokens.y, code_divisor(), biases[r]))
      .xzyw;
}

void store_fragment(uint row_tile, uint token_tile, vec4 sums) {
  store_pair(fragment_token(token_tile), fragment_row(row_tile), sums.xz);
  store_pair(fragment_token(token_tile) + 1, fragment_row(row_tile), sums.yw);
}

const uint FRAGMENTS = ROW_TILES * TOKEN_TILES;
const uint ROUND = SHARED_FRAGMENTS < TEAMS ? 1 : SHARED_FRAGMENTS / TEAMS;  // Fragments of each team that fit at once.
shared vec4 team_sums[SHARED_FRAGMENTS == 0 ? 1 : SHARED_FRAGMENTS * LANES];

void add_teams_and_store() {
  [[dont_unroll]] for (uint round = 0; round * ROUND < FRAGMENTS; ++round) {
    if (round > 0) barrier();
    UNROLLED(t, TOKEN_TILES)
      UNROLLED(r, ROW_TILES) {
        const uint f = t * ROW_TILES + r;
        if (f / ROUND == round) team_sums[(f % ROUND * TEAMS + team) * LANES + lane] = restored_fragment(r, t);
      }
    barrier();
    [[dont_unroll]] for (uint i = team_k; i < min(ROUND, FRAGMENTS - round * ROUND); i += teams_k) {
      vec4 sums = vec4(0);
      for (uint from = 0; from < teams_k; ++from) sums += team_sums[(i * TEAMS + team - team_k + from) * LANES + lane];
      const uint f = round * ROUND + i;
      store_fragment(f % ROW_TILES, f / ROW_TILES, sums);
    }
  }
}

void main() {
  find_share();
  multiply();
  UNROLLED(r, ROW_TILES) biases[r] = team_k == 0 ? row_biases(fragment_row(r)) : vec2(0);
  share_tokens();
  if (teams_k > 1) {
    add_teams_and_store();
  } else {
    UNROLLED(t, TOKEN_TILES)
      UNROLLED(r, ROW_TILES) store_fragment(r, t, restored_fragment(r, t));
  }
  const uint rows = teams_m * ROW_TILES * TILE_ROWS;
  join_parts(gl_WorkGroupID.x * rows, rows);
}
