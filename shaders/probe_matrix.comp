#version 460
// One subgroup reports which elements of each cooperative matrix its lanes own, and multiplies two that it rebuilt
// element by element with the arithmetic of halves.glsl.
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "common.glsl"

layout(constant_id = 7) const uint M = 16;
layout(constant_id = 8) const uint N = 16;
layout(constant_id = 9) const uint K = 16;

layout(push_constant) uniform Job {
  uint64_t owned;    // [A, B and the accumulator][element][lane], each the row-major index of what the lane holds.
  uint64_t product;  // [M, N]
  uint section;      // Floats in each third of `owned`.
}
job;

const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor;
shared float16_t half_indices[M * K + K * N];
shared float float_indices[M * N];

void report(uint matrix, uint element, float index) {
  Floats(job.owned).at[matrix * job.section + element * SUBGROUP_SIZE + invocation()] = index;
}

// (index % 16) / 2^18, which is subnormal, as F16 weights may be.
float16_t subnormal(float16_t index) { return (unpackFloat2x16(uint(index) % 16) * f16vec2(64)).x; }

void main() {
  for (uint i = invocation(); i < half_indices.length(); i += SUBGROUP_SIZE) half_indices[i] = float16_t(i);
  for (uint i = invocation(); i < float_indices.length(); i += SUBGROUP_SIZE) float_indices[i] = float(i);
  barrier();

  coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> a;
  coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> b;
  coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator> sums;
  coopMatLoad(a, half_indices, 0, K, BY_ROWS);
  coopMatLoad(b, half_indices, 0, N, BY_ROWS);
  coopMatLoad(sums, float_indices, 0, N, BY_ROWS);
  UNROLLED(i, a.length()) report(0, i, float(a[i])), a[i] = subnormal(a[i]);
  UNROLLED(i, b.length()) report(1, i, float(b[i])), b[i] = float16_t(uint(b[i]) % 16) / float16_t(4);
  UNROLLED(i, sums.length()) report(2, i, sums[i]);
  coopMatStore(coopMatMulAdd(a, b, sums), Floats(job.product).at, 0, N, BY_ROWS);
}
