#version 460
// One or a few tokens in F32, with no pass before it. Bound by memory for one token, and by multiply-adds beyond two.
// Each lane sums over its own units; the four lanes of a row meet only at the end.
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "team.glsl"

// A step's activations are loaded once for the team. The spare vec4 after each unit spreads units over the banks.
shared vec4 staged_x[TEAMS][TOKENS][4][9];

uint inputs[TOKENS];
vec4 next_x[TOKENS];
vec2 sums[ROW_TILES][TOKENS];

void fetch_x(uint step) {
  UNROLLED(t, TOKENS) next_x[t] = load_floats(inputs[t], step * STEP + 4 * lane);
}

void begin_sums(uint step) {
  UNROLLED(t, TOKENS) inputs[t] = input_of(t);
  fetch_tokens(false);
  fetch_x(step);
  UNROLLED(r, ROW_TILES) {
    ranges[r] = float_range(ranges[r]);
    UNROLLED(t, TOKENS) sums[r][t] = vec2(0);
  }
}

void multiply_octet(uint octet, uint next_step) {
  UNROLLED(h, 2) {
    vec4 weights[ROW_TILES][2];
    UNROLLED(r, ROW_TILES) {
      UNROLLED(side, 2) {
        const Unit unit = Unit(r, side);
        const vec2 scale = group_scale(unit, octet * GROUPS / 4, ranges[r][side]);
        weights[r][side] =
            vec4(float_pair(unit, 4 * octet + 2 * h, scale), float_pair(unit, 4 * octet + 2 * h + 1, scale));
      }
    }
    if (octet == 3 && h == 1) release_cells(next_step);
    UNROLLED(t, TOKENS) {
      const vec4 x = staged_x[team][t][lane % 4][2 * octet + h];
      UNROLLED(r, ROW_TILES)
        UNROLLED(i, 4) {
          sums[r][t] = fma(vec2(weights[r][0][i], weights[r][1][i]), vec2(x[i]), sums[r][t]);
        }
    }
  }
}

void multiply_step(uint step, uint next_step, bool live) {
  team_barrier();
  UNROLLED(t, TOKENS) staged_x[team][t][lane / 8][lane % 8] = next_x[t];
  fetch_x(next_step);
  team_barrier();
  if (live)
    multiply_octet(0, next_step), multiply_octet(1, next_step), multiply_octet(2, next_step),
        multiply_octet(3, next_step);
}

void end_sums() {
  UNROLLED(r, ROW_TILES)
    UNROLLED(t, TOKENS) {
      sums[r][t] += subgroupShuffleXor(sums[r][t], 1);
      sums[r][t] += subgroupShuffleXor(sums[r][t], 2);
    }
}

vec4 fragment(uint row_tile, uint token_tile) {
  vec4 mine = vec4(0);
  UNROLLED(t, TOKENS) {
    mine = mix(mine, sums[row_tile][t].xxyy, equal(fragment_token(token_tile) + uvec4(0, 1, 0, 1), uvec4(t)));
  }
  return mine;
}

float code_divisor() { return 1; }
