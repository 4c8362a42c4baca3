#version 460
// Integer products of codes and 8-bit activations, rescaled in F32 after each group:
//   sums += (codes . activations) * weight scale * activation scale + weight offset * sum of activations
// Bound by that rescaling. One product must lie within one unit, so codes change lanes through shared memory. A group
// of 16 is staged as a whole unit with zeros in its other half, since some devices multiply only 32 deep.
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "common.glsl"
#include "team.glsl"
#include "halves.glsl"
#include "prepared.glsl"
#include "staged_sums.glsl"

const uint STEP_GROUPS = 4 * GROUPS, ALL_ROWS = TEAMS * TEAM_ROWS, ALL_TOKENS = TEAMS * TOKENS;

// Matrices load from multiples of 16 bytes, so where a product is only 8 deep, each octet gets 16 bytes to itself.
const uint VECTOR_OCTETS = MATRIX_K == 8 ? 1 : 2, UNIT_VECTORS = 4 / VECTOR_OCTETS;
const uint WEIGHT_STRIDE = UNIT_VECTORS * STEP_GROUPS + 1, X_STRIDE = UNIT_VECTORS * 4 + 1;  // One spreads the banks.

shared uvec4 staged_codes[ALL_ROWS * WEIGHT_STRIDE], staged_x[ALL_TOKENS * X_STRIDE];
shared vec4 weight_scales[STEP_GROUPS * ALL_ROWS / 4], weight_offsets[OFFSETS ? STEP_GROUPS * ALL_ROWS / 4 : 1];
shared vec4 x_scales[ALL_TOKENS], x_sums[OFFSETS ? STEP_GROUPS * ALL_TOKENS / 4 : 1];

#define STAGE_SIXTEEN(array, unit_at, which, codes)       \
  array[(unit_at) + (which) * 2 / VECTOR_OCTETS] = codes; \
  if (VECTOR_OCTETS == 1) array[(unit_at) + (which) * 2 + 1] = codes.zwxy

uint x_index[TOKEN_TILES];

void begin_sums(uint step) {
  clear_sums();
  UNROLLED(t, TOKEN_TILES) {
    x_index[t] = (input_of(8 * t + lane / 4) * job.steps * 4 + lane % 4) * INT8_UNIT_STRIDE;
  }
}

// Adding 1024 + 256 leaves a code's two's complement in the low byte of a half float. The factors are too large to
// merge into one, which a compiler would otherwise do.
uint low_bytes(f16vec2 codes) {
  precise f16vec2 shifted = fma(codes * f16vec2(half_code_divisor() / 1024), f16vec2(1024), f16vec2(1280));
  return packFloat2x16(shifted);
}

uint integer_pair(uint r, uint side, uint pair) {
  return low_bytes(half_codes(Unit(r, side), pair, f16vec2(CODE_ZERO / -1024.0)));
}

void stage_weights(uint r, uint side) {
  const uint row = my_row(r, side);
  UNROLLED(i, GROUPS) {
    const uint group = lane % 4 * GROUPS + i;
    UNROLLED(h, 2) {
      uvec4 codes = uvec4(0);
      if (GROUPS == 1 || h == i)
        UNROLLED(j, 4) {
          codes[j] = pack_int8(integer_pair(r, side, 8 * h + 2 * j), integer_pair(r, side, 8 * h + 2 * j + 1));
        }
      STAGE_SIXTEEN(staged_codes, row * WEIGHT_STRIDE + group * UNIT_VECTORS, h, codes);
    }
    const vec2 scale = group_scale(Unit(r, side), i, ranges[r][side]);
    weight_scales[(group * ALL_ROWS + row) / 4][row % 4] = scale.x;
    if (OFFSETS) weight_offsets[(group * ALL_ROWS + row) / 4][row % 4] = scale.y;
  }
}

void stage_x(uint t, uint step) {
  Words4 unit = Words4(job.x + 16 * uint64_t(x_index[t] + step * 4 * INT8_UNIT_STRIDE));
  const uint token = my_token(t);
  UNROLLED(h, 2) {
    const uvec4 codes = unit.at[h];
    STAGE_SIXTEEN(staged_x, token * X_STRIDE + lane % 4 * UNIT_VECTORS, h, codes);
  }
  const vec4 facts = uintBitsToFloat(unit.at[2]);
  x_scales[(lane % 4 * ALL_TOKENS + token) / 4][token % 4] = facts.x;
  if (OFFSETS)
    UNROLLED(i, GROUPS) {
      x_sums[((lane % 4 * GROUPS + i) * ALL_TOKENS + token) / 4][token % 4] =
          GROUPS == 1 ? facts.y + facts.z : facts[1 + i];
    }
}

void multiply_group(uint group, uint row, uint token, inout Sums into) {
  coopmat<int, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator> products =
      coopmat<int, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>(0);
  UNROLLED(slice, 32 / MATRIX_K) {
    coopmat<int8_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA> codes;
    coopmat<int8_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB> tokens;
    const uint vector = slice * MATRIX_K / 8 / VECTOR_OCTETS;
    coopMatLoad(codes, staged_codes, row * WEIGHT_STRIDE + group * UNIT_VECTORS + vector, WEIGHT_STRIDE, BY_ROWS);
    coopMatLoad(tokens, staged_x, token * X_STRIDE + group / GROUPS * UNIT_VECTORS + vector, X_STRIDE, BY_COLUMNS);
    products = coopMatMulAdd(codes, tokens, products);
  }

  // A stride of zero spreads a column of scales over all tokens, or a row of them over all weight rows.
  Sums of_row, of_token;
  coopMatLoad(of_row, weight_scales, (group * ALL_ROWS + row) / 4, 0, BY_COLUMNS);
  coopMatLoad(of_token, x_scales, (group / GROUPS * ALL_TOKENS + token) / 4, 0, BY_ROWS);
  into += Sums(products) * of_row * of_token;
  if (OFFSETS) {
    coopMatLoad(of_row, weight_offsets, (group * ALL_ROWS + row) / 4, 0, BY_COLUMNS);
    coopMatLoad(of_token, x_sums, (group * ALL_TOKENS + token) / 4, 0, BY_ROWS);
    into += of_row * of_token;
  }
}

void multiply_step(uint step, uint next_step, bool live) {
  team_barrier();
  UNROLLED(t, TOKEN_TILES) stage_x(t, step);
  UNROLLED(r, ROW_TILES)
    UNROLLED(side, 2) stage_weights(r, side);
  release_cells(next_step);
  team_barrier();
  if (!live) return;
  for (uint group = 0; group < STEP_GROUPS; ++group) {
    UNROLLED(i, MY_MATRICES) {
      uint row, token;
      if (find_matrix(i, row, token)) multiply_group(group, row, token, sums[i]);
    }
  }
}

float code_divisor() { return 1; }
