#version 460
// coopmat.comp for any other element ownership: the same octets pass through shared memory, 32 k at a time.
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#include "common.glsl"
#include "team.glsl"
#include "halves.glsl"
#include "prepared.glsl"
#include "staged_sums.glsl"

const uint STRIDE = 5;  // Four octets, and one spare to spread rows over the banks.
shared uvec4 staged_weights[TEAMS * TEAM_ROWS * STRIDE], staged_x[TEAMS * TOKENS * STRIDE];

uint x_index[TOKEN_TILES];

void begin_sums(uint step) {
  clear_sums();
  UNROLLED(t, TOKEN_TILES) x_index[t] = fragment_index(input_of(8 * t + lane / 4), job.steps, lane % 4);
}

void stage(uint step, uint octet) {
  UNROLLED(t, TOKEN_TILES) {
    staged_x[my_token(t) * STRIDE + lane % 4] =
        Words4(job.x).at[x_index[t] + step * FRAGMENT_STEP_STRIDE + octet * FRAGMENT_OCTET_STRIDE];
  }
  UNROLLED(r, ROW_TILES)
    UNROLLED(side, 2) {
      const Unit unit = Unit(r, side);
      staged_weights[my_row(r, side) * STRIDE + lane % 4] =
          half_octet(unit, octet, group_half_scale(unit, octet, ranges[r][side]));
    }
}

void multiply_staged() {
  UNROLLED(slice, 32 / MATRIX_K)
    UNROLLED(i, MY_MATRICES) {
      uint row, token;
      if (!find_matrix(i, row, token)) continue;
      coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA> weights;
      coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB> tokens;
      coopMatLoad(weights, staged_weights, row * STRIDE + slice * MATRIX_K / 8, STRIDE, BY_ROWS);
      coopMatLoad(tokens, staged_x, token * STRIDE + slice * MATRIX_K / 8, STRIDE, BY_COLUMNS);
      sums[i] = coopMatMulAdd(weights, tokens, sums[i]);
    }
}

void multiply_step(uint step, uint next_step, bool live) {
  UNROLLED(octet, 4) {
    team_barrier();
    stage(step, octet);
    if (octet == 3) release_cells(next_step);
    team_barrier();
    if (live) multiply_staged();
  }
}

float code_divisor() { return half_code_divisor(); }
