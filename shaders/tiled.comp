#version 460
// The portable product for many tokens: F32 throughout and no optional feature. Bound by multiply-adds.
//
// Each invocation decodes one cell. A slice of 32 k, one octet from each unit, goes through shared memory, and then
// each invocation multiplies 8 rows by THREAD_TOKENS tokens in registers. Its rows are two runs of four, half the
// workgroup's rows apart, so that neighbouring invocations read neighbouring banks.
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "job.glsl"

const uint THREADS = gl_WorkGroupSize.x, ROWS = ROW_TILES * TILE_ROWS;  // ROW_TILES is THREADS / LANES.
const uint THREADS_DOWN = ROWS / 8, THREADS_ACROSS = THREADS / THREADS_DOWN, THREAD_TOKENS = TOKENS / THREADS_ACROSS;
const uint X_LOADS = (8 * TOKENS + THREADS - 1) / THREADS;

// [position in the octet][unit][rows / 4] and [token][unit and half of the octet], both padded to spread the banks.
shared vec4 staged_weights[8][4][ROWS / 4 + 2];
shared vec4 staged_x[TOKENS][9];

uint down, across;
uint inputs[X_LOADS];
vec4 next_x[X_LOADS];
vec4 sums[THREAD_TOKENS][2];

void fetch_x(uint step, uint octet) {
  const uint k = step * STEP + invocation() % 8 / 2 * 32 + 8 * octet + invocation() % 2 * 4;
  UNROLLED(i, X_LOADS) next_x[i] = load_floats(inputs[i], k);
}

void stage(vec2 ranges, uint octet) {
  UNROLLED(i, X_LOADS) {
    const uint token = (i * THREADS + invocation()) / 8;
    if (token < TOKENS) staged_x[token][invocation() % 8] = next_x[i];
  }
  const uint row = invocation() / 4 * 2;
  UNROLLED(side, 2) {
    const vec2 scale = group_scale(Unit(0, side), octet * GROUPS / 4, ranges[side]);
    UNROLLED(pair, 4) {
      const vec2 weights = float_pair(Unit(0, side), 4 * octet + pair, scale);
      UNROLLED(i, 2) staged_weights[2 * pair + i][lane % 4][row / 4][row % 4 + side] = weights[i];
    }
  }
}

void multiply_staged() {
  [[dont_unroll]] for (uint unit = 0; unit < 4; ++unit) {
    UNROLLED(quad, 2) {
      vec4 weights[4][2];
      UNROLLED(i, 4)
        UNROLLED(h, 2) weights[i][h] = staged_weights[4 * quad + i][unit][h * THREADS_DOWN + down];
      UNROLLED(t, THREAD_TOKENS) {
        const vec4 x = staged_x[t * THREADS_ACROSS + across][2 * unit + quad];
        UNROLLED(i, 4)
          UNROLLED(h, 2) sums[t][h] = fma(weights[i][h], vec4(x[i]), sums[t][h]);
      }
    }
  }
}

void store(uint first_row) {
  share_tokens();
  UNROLLED(h, 2)
    UNROLLED(pair, 2) {
      const uint row = first_row + 4 * (h * THREADS_DOWN + down) + 2 * pair;
      const vec2 ranges = float_range(row_ranges(row)), biases = row_biases(row);
      UNROLLED(t, THREAD_TOKENS) {
        store_pair(t * THREADS_ACROSS + across, row,
                   restore(pair == 0 ? sums[t][h].xy : sums[t][h].zw, ranges, 1, 1, biases));
      }
    }
}

void main() {
  find_run();
  lane = invocation() % LANES;
  // Neighbours share their rows and next neighbours their tokens, the two patterns that shared memory serves at once.
  down = invocation() / 2 % THREADS_DOWN, across = invocation() / (2 * THREADS_DOWN) * 2 + invocation() % 2;
  const uint first_row = gl_WorkGroupID.x * ROWS;
  const uint64_t tiles = row_tile_address(gl_WorkGroupID.x * ROW_TILES + invocation() / LANES);
  const vec2 ranges = float_range(row_ranges(first_row + invocation() / 4 * 2));
  UNROLLED(i, X_LOADS) inputs[i] = input_of((i * THREADS + invocation()) / 8);
  UNROLLED(t, THREAD_TOKENS)
    UNROLLED(h, 2) sums[t][h] = vec4(0);

  load_cell(0, tiles, first_step);
  fetch_tokens(false);
  fetch_x(first_step, 0);
  load_table(job.table);
  for (uint step = first_step; step < end_step; ++step) {
    const uint next_step = min(step + 1, end_step - 1);
    UNROLLED(octet, 4) {
      barrier();
      stage(ranges, octet);
      if (octet == 3) load_cell(0, tiles, next_step);
      fetch_x(octet == 3 ? next_step : step, (octet + 1) % 4);
      barrier();
      multiply_staged();
    }
  }
  store(first_row);
  join_parts(first_row, ROWS);
}
