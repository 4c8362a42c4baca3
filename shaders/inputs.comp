#version 460
// The pass before a product. One workgroup brings one input into device memory as F32, unless it is there already, and
// derives the form that the planned kernel reads. Bound by latency for few inputs, and by memory or the bus for many.
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "glu.glsl"
#include "host_rows.glsl"
#include "prepared.glsl"

const uint SOURCE_FLOATS = 0, SOURCE_HOST = 1, SOURCE_GLU = 2;

layout(push_constant) uniform Job {
  uint64_t floats;  // [inputs, stride], padded with zeros.
  uint64_t host_rows;
  uint64_t gate, up;
  uint64_t derived, ranges;
  uint source, form, activation;
  uint first, columns, stride, steps, glu_stride;
}
job;

struct Octet {
  vec4 low, high;
};

uint input_row;
shared uint subgroup_largest[gl_WorkGroupSize.x / SUBGROUP_SIZE];

vec2 widen(uint pair, uint element) {
  return element == ELEMENT_F16 ? unpackHalf2x16(pair) : uintBitsToFloat(uvec2(pair << 16, pair & 0xFFFF0000u));
}

Octet read_host(uint octet) {
  const HostRow row = HostRows(job.host_rows).at[input_row];
  if (moves_whole(row, 8 * octet, 8, job.columns)) {
    if (row.element == ELEMENT_F32)
      return Octet(Floats4(row.address).at[2 * octet], Floats4(row.address).at[2 * octet + 1]);
    const uvec4 pairs = Words4(row.address).at[octet];
    return Octet(vec4(widen(pairs.x, row.element), widen(pairs.y, row.element)),
                 vec4(widen(pairs.z, row.element), widen(pairs.w, row.element)));
  }
  vec4 values[2];
  UNROLLED(i, 8) {
    const uint k = 8 * octet + i;
    values[i / 4][i % 4] = k >= job.columns             ? 0
                           : row.element == ELEMENT_F32 ? Floats(row.address).at[k]
                                                        : widen(uint(Shorts(row.address).at[k]), row.element).x;
  }
  return Octet(values[0], values[1]);
}

Octet read_glu(uint octet) {
  vec4 values[2];
  UNROLLED(h, 2) {
    // The up half of a merged weight may start at any column, hence single floats.
    const uvec4 k = 8 * octet + 4 * h + uvec4(0, 1, 2, 3), at = input_row * job.glu_stride + min(k, job.columns - 1);
    vec4 gate, up;
    UNROLLED(i, 4) gate[i] = Floats(job.gate).at[at[i]], up[i] = Floats(job.up).at[at[i]];
    values[h] = mix(vec4(0), glu(job.activation, gate, up), lessThan(k, uvec4(job.columns)));
  }
  return Octet(values[0], values[1]);
}

Floats4 floats_of(uint octet) { return Floats4(job.floats + 4 * uint64_t(input_row * job.stride + 8 * octet)); }
Octet read_floats(uint octet) { return Octet(floats_of(octet).at[0], floats_of(octet).at[1]); }
uint magnitude_bits(Octet values) { return max(magnitude_bits(values.low), magnitude_bits(values.high)); }

// Returns the largest magnitude that this invocation saw.
uint bring_in() {
  uint largest = 0;
  for (uint octet = invocation(); octet < job.stride / 8; octet += gl_WorkGroupSize.x) {
    Octet values;
    if (job.source == SOURCE_FLOATS) {
      values = read_floats(octet);
    } else {
      values = job.source == SOURCE_HOST ? read_host(octet) : read_glu(octet);
      floats_of(octet).at[0] = values.low, floats_of(octet).at[1] = values.high;
    }
    largest = max(largest, magnitude_bits(values));
  }
  return largest;
}

uint workgroup_max(uint value) {
  value = subgroupMax(value);
  if (subgroupElect()) subgroup_largest[gl_SubgroupID] = value;
  barrier();
  for (uint i = gl_SubgroupInvocationID; i < subgroup_largest.length(); i += SUBGROUP_SIZE)
    value = max(value, subgroup_largest[i]);
  return subgroupMax(value);
}

void write_halves(uint octet, Octet values) {
  const uint at = job.form == FORM_HALF_ROWS
                      ? input_row * job.steps * 16 + octet
                      : fragment_index(input_row, job.steps, octet / 4 % 4) + octet / 16 * FRAGMENT_STEP_STRIDE +
                            octet % 4 * FRAGMENT_OCTET_STRIDE;
  OutWords4(job.derived).at[at] = uvec4(packHalf2x16(values.low.xy), packHalf2x16(values.low.zw),
                                        packHalf2x16(values.high.xy), packHalf2x16(values.high.zw));
}

uint pack_codes(ivec4 codes) { return pack_int8(codes.x & 0xFF | codes.y << 16, codes.z & 0xFF | codes.w << 16); }

// Four neighbouring invocations hold a unit. A NaN or infinity among them becomes the unit's scale.
void write_int8(uint octet, Octet values) {
  uint largest = magnitude_bits(values);
  largest = max(largest, subgroupShuffleXor(largest, 1));
  largest = max(largest, subgroupShuffleXor(largest, 2));
  const float scale = uintBitsToFloat(largest) / 127, inverse = scale < 1e-30 ? 0 : 1 / scale;
  const ivec4 low = ivec4(roundEven(values.low * inverse)), high = ivec4(roundEven(values.high * inverse));
  const ivec4 both = low + high;
  int sum = both.x + both.y + both.z + both.w;
  sum += subgroupShuffleXor(sum, 1);
  const int other_sum = subgroupShuffleXor(sum, 2);

  const uint64_t unit = job.derived + 16 * uint64_t((input_row * job.steps * 4 + octet / 4) * INT8_UNIT_STRIDE);
  OutWords2(unit).at[octet % 4] = uvec2(pack_codes(low), pack_codes(high));
  if (octet % 4 == 0) Floats4(unit).at[2] = scale * vec4(1, sum, other_sum, 0);
}

void main() {
  input_row = job.first + gl_WorkGroupID.x;
  const uint largest = bring_in();
  if (job.form == FORM_FLOATS) return;

  const float range = range_factor(workgroup_max(largest));
  if (invocation() == 0) Floats(job.ranges).at[input_row] = range;
  // Each invocation rereads only what it wrote itself.
  for (uint octet = invocation(); octet < job.steps * 16; octet += gl_WorkGroupSize.x) {
    Octet values = octet < job.stride / 8 ? read_floats(octet) : Octet(vec4(0), vec4(0));
    values.low *= range, values.high *= range;
    if (job.form == FORM_INT8) {
      write_int8(octet, values);
    } else {
      write_halves(octet, values);
    }
  }
}
