// The frame of the vector and cooperative-matrix kernels: everything but the arithmetic.
//
// A team is 32 invocations, one for each cell of a tile. It streams ROW_TILES rows of tiles through its registers and
// multiplies them by TOKENS tokens. A workgroup's teams divide rows, tokens and steps of K as the job says.
//
// A team's sums are fragments of 16 rows by 8 tokens. Of each, lane 4g + c holds rows 2g and 2g + 1 of tokens 2c and
// 2c + 1, as vec4(row 0 token 0, row 0 token 1, row 1 token 0, row 1 token 1). That is how NVIDIA's accumulators lie.
#include "job.glsl"

// Whether the next step's cells have registers of their own, or reuse this step's once those are decoded.
layout(constant_id = 4) const bool DOUBLE_BUFFERED = true;
layout(constant_id = 5) const uint SHARED_FRAGMENTS = 32;  // Room for adding up teams that divide K.

const uint TEAMS = gl_WorkGroupSize.x / LANES, TOKEN_TILES = (TOKENS + 7) / 8;
const bool TEAM_IS_SUBGROUP = SUBGROUP_SIZE == LANES;

uint team, team_k;
uint first_row_tile, first_token;  // The team's, the latter within the run.
uint64_t tile_rows[ROW_TILES];
vec2 ranges[ROW_TILES];

// What each kernel defines. A step that is not `live` is only there to keep the workgroup's barriers in line.
void begin_sums(uint step);
void multiply_step(uint step, uint next_step, bool live);
void end_sums();
vec4 fragment(uint row_tile, uint token_tile);
vec2 fragment_token_ranges(uint token_tile);
float code_divisor();

void team_barrier() {
  if (TEAM_IS_SUBGROUP) {
    subgroupBarrier();
  } else {
    barrier();
  }
}

uint64_t tile_at(uint row_tile, uint step) { return tile_rows[row_tile] + step * TILE_BYTES; }

// A kernel calls this as soon as it has decoded the last of a cell, to give the load the most time.
void release_cell(uint row_tile, uint next_step) {
  if (!DOUBLE_BUFFERED) load_cell(row_tile, tile_at(row_tile, next_step));
}

vec2 prepared_token_ranges(uint token_tile) {
  const uint token = first_token + 8 * token_tile + lane % 4 * 2;
  return vec2(token_range(token), token_range(token + 1));
}

void find_share() {
  team = TEAM_IS_SUBGROUP ? gl_SubgroupID : invocation() / LANES;
  lane = TEAM_IS_SUBGROUP ? gl_SubgroupInvocationID : invocation() % LANES;
  const uint plane = TEAMS / job.teams_k;
  team_k = team / plane;
  const uint in_plane = team - team_k * plane, team_n = in_plane / job.teams_m;
  first_row_tile = (gl_WorkGroupID.x * job.teams_m + in_plane - team_n * job.teams_m) * ROW_TILES;
  first_token = team_n * TOKENS;
  find_run(plane / job.teams_m * TOKENS);
  UNROLLED(r, ROW_TILES) {
    tile_rows[r] = row_tile_address(first_row_tile + r);
    ranges[r] = row_ranges((first_row_tile + r) * TILE_ROWS + lane / 4 * 2);
  }
}

// Teams take steps in turn, so that a workgroup reads one stretch of memory.
void multiply() {
  const uint last = end_step - 1, start = first_step + team_k;
  UNROLLED(r, ROW_TILES) load_cell(DOUBLE_BUFFERED ? ROW_TILES + r : r, tile_at(r, min(start, last)));
  begin_sums(min(start, last));
  load_table(job.table);

  const uint stop = !TEAM_IS_SUBGROUP ? end_step + team_k : first_token < run.count ? end_step : 0;
  for (uint step = start; step < stop; step += job.teams_k) {
    const uint next = step + job.teams_k;
    if (DOUBLE_BUFFERED) {
      UNROLLED(r, ROW_TILES) copy_cell(r, ROW_TILES + r);
      if (next < end_step) UNROLLED(r, ROW_TILES) load_cell(ROW_TILES + r, tile_at(r, next));
    }
    multiply_step(min(step, last), next < end_step ? next : min(step, last), TEAM_IS_SUBGROUP || step < end_step);
  }
  end_sums();
}

vec4 restored_fragment(uint row_tile, uint token_tile) {
  const vec2 tokens = fragment_token_ranges(token_tile), rows = ranges[row_tile];
  const vec4 roots = vec2(range_root(rows.x), range_root(rows.y)).xxyy * vec2(range_root(tokens.x), range_root(tokens.y)).xyxy;
  return RESTORED(fragment(row_tile, token_tile), roots, code_divisor());
}

void store_fragment(uint row_tile, uint token_tile, vec4 sums) {
  const uint row = (first_row_tile + row_tile) * TILE_ROWS + lane / 4 * 2;
  const uint token = first_token + 8 * token_tile + lane % 4 * 2;
  const uint64_t even = destination(token), odd = destination(token + 1);
  if (token < run.count) store_pair(even, row, sums.xz);
  if (token + 1 < run.count) store_pair(odd, row, sums.yw);
}

const uint FRAGMENTS = ROW_TILES * TOKEN_TILES;
const uint ROUND = SHARED_FRAGMENTS < TEAMS ? 1 : SHARED_FRAGMENTS / TEAMS;
shared vec4 team_sums[SHARED_FRAGMENTS == 0 ? 1 : SHARED_FRAGMENTS * LANES];

void add_teams_and_store() {
  const uint plane = TEAMS / job.teams_k, in_plane = team - team_k * plane;
  UNROLLED(round, (FRAGMENTS + ROUND - 1) / ROUND) {
    const uint first = round * ROUND, count = min(ROUND, FRAGMENTS - first);
    if (round > 0) barrier();
    UNROLLED(i, ROUND) {
      const uint f = min(first + i, FRAGMENTS - 1);
      if (i < count) team_sums[(i * TEAMS + team) * LANES + lane] = restored_fragment(f % ROW_TILES, f / ROW_TILES);
    }
    barrier();
    for (uint i = team_k; i < count; i += job.teams_k) {
      vec4 sums = vec4(0);
      for (uint from = in_plane; from < TEAMS; from += plane) sums += team_sums[(i * TEAMS + from) * LANES + lane];
      store_fragment((first + i) % ROW_TILES, (first + i) / ROW_TILES, sums);
    }
  }
}

void main() {
  find_share();
  multiply();
  if (SHARED_FRAGMENTS > 0 && job.teams_k > 1) {
    add_teams_and_store();
  } else {
    UNROLLED(t, TOKEN_TILES) UNROLLED(r, ROW_TILES) store_fragment(r, t, restored_fragment(r, t));
  }
  const uint rows = job.teams_m * ROW_TILES * TILE_ROWS;
  join_parts(gl_WorkGroupID.x * rows, rows);
}
