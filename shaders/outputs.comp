#version 460
// The pass after a product: writes results into the callers' tensors in whole lines, as the bus likes them. Each output
// row is a weighted sum of `terms` result rows, which for an FFN are a token's slots.
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "host_rows.glsl"

layout(push_constant) uniform Job {
  uint64_t results;  // [output rows * terms, stride]
  uint64_t host_rows;
  uint64_t weights;  // For each result row, its weight and whether it was computed at all; 0 where all are 1.
  uint first, columns, stride, terms;
}
job;

uint shift_right_to_even(uint value, uint shift) {
  return (value + (1 << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

// Spelled out because packHalf2x16 may round either way.
uint narrow(float value, uint element) {
  const uint bits = floatBitsToUint(value), magnitude = bits & 0x7FFFFFFFu, sign = bits >> 16 & 0x8000;
  if (magnitude > 0x7F800000u) return 0x7FFF;
  if (element == ELEMENT_BF16) return sign | shift_right_to_even(magnitude, 16);
  const uint exponent = magnitude >> 23;
  if (exponent > 112) return sign | min(shift_right_to_even(magnitude - (112 << 23), 13), 0x7C00);
  return sign | shift_right_to_even(magnitude & 0x7FFFFF | 0x800000, min(126 - exponent, 25));
}

vec4 weighted_sum(uint output_row, uint quad) {
  vec4 sum = vec4(0);
  for (uint first = 0; first < job.terms; first += 4) {
    // Four terms at a time and no branch on a loaded value, so that the loads overlap.
    UNROLLED(i, 4) {
      const uint row = output_row * job.terms + min(first + i, job.terms - 1);
      const vec2 weight = job.weights == 0 ? vec2(1) : Floats2(job.weights).at[row];
      const vec4 term = weight.x * Floats4(job.results + uint64_t(row) * (4 * job.stride)).at[quad];
      sum += mix(vec4(0), term, bvec4(weight.y != 0 && first + i < job.terms));
    }
  }
  return sum;
}

void main() {
  const uint output_row = job.first + gl_WorkGroupID.y, quad = gl_WorkGroupID.x * gl_WorkGroupSize.x + invocation();
  if (4 * quad >= job.columns) return;
  const HostRow row = HostRows(job.host_rows).at[output_row];
  const vec4 sum = weighted_sum(output_row, quad);

  uvec4 narrowed;
  if (row.element != ELEMENT_F32)
    UNROLLED(i, 4) narrowed[i] = narrow(sum[i], row.element);
  if (!moves_whole(row, 4 * quad, 4, job.columns)) {
    UNROLLED(i, 4) {
      const uint column = 4 * quad + i;
      if (column < job.columns && row.element == ELEMENT_F32) Floats(row.address).at[column] = sum[i];
      if (column < job.columns && row.element != ELEMENT_F32) Shorts(row.address).at[column] = uint16_t(narrowed[i]);
    }
  } else if (row.element == ELEMENT_F32) {
    Floats4(row.address).at[quad] = sum;
  } else {
    OutWords2(row.address).at[quad] = narrowed.xz | narrowed.yw << 16;
  }
}
