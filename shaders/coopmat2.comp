#version 460
// The product as VK_NV_cooperative_matrix2 likes it: a workgroup holds one matrix of sums, tensor layouts clamp its
// edges, and the driver decides who loads what. It asks the decoder for one weight at a time, which is what bounds it.
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_NV_cooperative_matrix2 : require
#define CELLS_STAY_IN_MEMORY
#include "common.glsl"
#include "job.glsl"
#include "halves.glsl"

const uint ROWS = ROW_TILES * TILE_ROWS, DEPTH = 64;

#define Sums coopmat<float, gl_ScopeWorkgroup, ROWS, TOKENS, gl_MatrixUseAccumulator>

layout(buffer_reference, buffer_reference_align = 16) readonly buffer Halves { float16_t at[]; };
// Callbacks work out their own addresses, since a tile's size is not known when this file is compiled.
layout(buffer_reference, buffer_reference_align = 2) readonly buffer Unused { float16_t value; };

shared float ranges[ROWS];
shared uint inputs[TOKENS];

float16_t decode_weight(const in Unused unused, const in uint tile[2], const in uint within[2]) {
  const Unit unit =
      Unit(row_tile_address(tile[0]) + tile[1] * TILE_BYTES, within[0] / 2 * 4 + within[1] / 32, within[0] % 2);
  const uint k = within[1] % 32;
  const float range = ranges[tile[0] % ROW_TILES * TILE_ROWS + within[0]];
  return half_pair(unit, k / 2, group_half_scale(unit, k / 8, range))[k % 2];
}

float16_t gather_activation(const in Unused unused, const in uint block[2], const in uint within[2]) {
  return Halves(job.x).at[(inputs[block[0]] * job.steps + block[1]) * STEP + within[1]];
}

float store_sum(const in uint row_in_tile, const in uint token, const in float sum) {
  const uint row = gl_WorkGroupID.x * ROWS + row_in_tile;
  const vec2 restored =
      restore(vec2(sum), vec2(ranges[row_in_tile]), token_ranges[token], half_code_divisor(), row_biases(row & ~1));
  if (row < job.row_tiles * TILE_ROWS && token < run.count) Partials(destination(token)).at[row] = restored[row % 2];
  return sum;
}

void main() {
  find_run();
  fetch_tokens(true);
  const uint first_row = gl_WorkGroupID.x * ROWS, columns = job.steps * STEP;
  for (uint i = invocation(); i < ROWS; i += gl_WorkGroupSize.x) ranges[i] = row_ranges(first_row + (i & ~1))[i % 2];
  for (uint i = invocation(); i < TOKENS; i += gl_WorkGroupSize.x) inputs[i] = input_of(i);
  load_table(job.table);
  share_tokens();

  tensorLayoutNV<2> weight_layout = createTensorLayoutNV(2), gathered_layout = createTensorLayoutNV(2);
  weight_layout = setTensorLayoutBlockSizeNV(weight_layout, TILE_ROWS, STEP);
  weight_layout = setTensorLayoutDimensionNV(weight_layout, gl_NumWorkGroups.x * ROWS, columns);
  gathered_layout = setTensorLayoutBlockSizeNV(gathered_layout, 1, STEP);
  gathered_layout = setTensorLayoutDimensionNV(gathered_layout, TOKENS, columns);
  tensorLayoutNV<2, gl_CooperativeMatrixClampModeConstantNV> dense_layout =
      createTensorLayoutNV(2, gl_CooperativeMatrixClampModeConstantNV);
  dense_layout = setTensorLayoutDimensionNV(dense_layout, run.first + run.count, columns);
  const tensorViewNV<2, false, 1, 0> transposed = createTensorViewNV(2, false, 1, 0);

  Sums sums = Sums(0);
  for (uint step = first_step; step < end_step; ++step) {
    UNROLLED(slice, STEP / DEPTH) {
      const uint k = step * STEP + slice * DEPTH;
      coopmat<float16_t, gl_ScopeWorkgroup, ROWS, DEPTH, gl_MatrixUseA> weights;
      coopmat<float16_t, gl_ScopeWorkgroup, DEPTH, TOKENS, gl_MatrixUseB> tokens;
      coopMatLoadTensorNV(weights, Halves(run.matrix).at, 0,
                          sliceTensorLayoutNV(weight_layout, first_row, ROWS, k, DEPTH), decode_weight);
      if (routed()) {
        coopMatLoadTensorNV(tokens, Halves(job.x).at, 0, sliceTensorLayoutNV(gathered_layout, 0, TOKENS, k, DEPTH),
                            transposed, gather_activation);
      } else {
        coopMatLoadTensorNV(tokens, Halves(job.x).at, 0, sliceTensorLayoutNV(dense_layout, run.first, TOKENS, k, DEPTH),
                            transposed);
      }
      sums = coopMatMulAdd(weights, tokens, sums);
    }
  }
  coopMatPerElementNV(sums, sums, store_sum);
  join_parts(first_row, ROWS);
}
