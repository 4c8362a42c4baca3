#version 460
// The main kernel: weights are decoded straight into cooperative matrices, with no shared memory in between. It needs
// NVIDIA's element ownership, which the host has probed. Bound by memory up to 32 tokens, then by the matrix units.
//
// A dot product does not care about the order of k, so one 16-deep product takes four codes from each of a row's four
// units: just what the row's four lanes hold. The activations lie in the same order.
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#include "common.glsl"
#include "team.glsl"
#include "halves.glsl"
#include "prepared.glsl"

// Either each team loads its own activations, an octet before it needs them, or all teams have the same steps and load
// them together into shared memory, a stage ahead. A stage is what is multiplied between two barriers.
layout(constant_id = 6) const bool SHARED_X = false;
const uint STAGE_OCTETS = TOKENS <= 64 ? 4 : 2;

#define Sums coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>

Sums sums[ROW_TILES][TOKEN_TILES];
HalfScale scales[ROW_TILES][2];

void multiply_quads(inout Sums into, uvec4 even_row, uvec4 odd_row, uvec4 x, uint h) {
  coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> weights;
  coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB> tokens;
  UNROLLED(i, 4) {
    weights[i] = unpackFloat2x16(even_row[2 * h + i / 2])[i % 2];
    weights[4 + i] = unpackFloat2x16(odd_row[2 * h + i / 2])[i % 2];
    tokens[i] = unpackFloat2x16(x[2 * h + i / 2])[i % 2];
  }
  into = coopMatMulAdd(weights, tokens, into);
}

const uint STAGE = STAGE_OCTETS * TOKEN_TILES;  // In fragments of activations.
const uint LOADS = SHARED_X ? (STAGE + TEAMS - 1) / TEAMS : TOKEN_TILES;
uint x_offsets[LOADS];
uvec4 next_x[LOADS];
shared uvec4 shared_x[SHARED_X ? 2 * STAGE * LANES : 1];

uint x_offset(uint token_tile) { return 16 * fragment_index(input_of(8 * token_tile + lane / 4), job.steps, lane % 4); }

uvec4 load_x(uint offset, uint step, uint octet) {
  return Words4(job.x + (offset + step * (16 * FRAGMENT_STEP_STRIDE))).at[octet * FRAGMENT_OCTET_STRIDE];
}

bool has_load(uint i) { return STAGE % TEAMS == 0 || i * TEAMS + team < STAGE; }
uint stage_slot(uint step, uint octet) {
  return (STAGE_OCTETS == 4 ? step + octet / 4 : octet / STAGE_OCTETS) % 2 * STAGE * LANES + lane;
}

void fetch_stage(uint step, uint octet) {
  UNROLLED(i, LOADS)
    if (has_load(i)) next_x[i] = load_x(x_offsets[i], min(step + octet / 4, end_step - 1), octet % 4);
}

void publish_stage(uint step, uint octet) {
  UNROLLED(i, LOADS)
    if (has_load(i)) shared_x[stage_slot(step, octet) + (i * TEAMS + team) * LANES] = next_x[i];
}

void begin_sums(uint step) {
  UNROLLED(r, ROW_TILES)
    UNROLLED(t, TOKEN_TILES) sums[r][t] = Sums(0);
  if (!SHARED_X) {
    UNROLLED(t, LOADS) x_offsets[t] = x_offset(t), next_x[t] = load_x(x_offsets[t], step, 0);
  } else {
    UNROLLED(i, LOADS) {
      const uint mine = i * TEAMS + team;
      x_offsets[i] = x_offset(mine % TOKEN_TILES) + mine / TOKEN_TILES * 16 * FRAGMENT_OCTET_STRIDE;
    }
    fetch_stage(step, 0), publish_stage(step, 0), fetch_stage(step, STAGE_OCTETS);
  }
  fetch_tokens(true);
}

uvec4 take_x(uint t, uint step, uint next_step, uint octet) {
  if (SHARED_X) return shared_x[stage_slot(step, octet) + (octet % STAGE_OCTETS * TOKEN_TILES + t) * LANES];
  const uint i = t % LOADS;  // Which is t here; the remainder keeps the other form's dead code in bounds.
  const uvec4 x = next_x[i];
  next_x[i] = load_x(x_offsets[i], octet < 3 ? step : next_step, (octet + 1) % 4);
  return x;
}

void multiply_octet(uint step, uint next_step, uint octet) {
  if (SHARED_X && octet % STAGE_OCTETS == 0) {
    barrier();
    publish_stage(step, octet + STAGE_OCTETS), fetch_stage(step, octet + 2 * STAGE_OCTETS);
  }
  uvec4 weights[ROW_TILES][2];
  if (octet * GROUPS % 4 == 0) {
    UNROLLED(r, ROW_TILES)
      UNROLLED(side, 2) scales[r][side] = group_half_scale(Unit(r, side), octet, ranges[r][side]);
  }
  UNROLLED(r, ROW_TILES)
    UNROLLED(side, 2) weights[r][side] = half_octet(Unit(r, side), octet, scales[r][side]);
  if (octet == 3) release_cells(next_step);
  UNROLLED(t, TOKEN_TILES) {
    const uvec4 x = take_x(t, step, next_step, octet);
    UNROLLED(h, 2)
      UNROLLED(r, ROW_TILES) multiply_quads(sums[r][t], weights[r][0], weights[r][1], x, h);
  }
}

void multiply_step(uint step, uint next_step, bool live) {
  // Spelled out: drivers leave a loop this long rolled, and the cells would then have to leave the registers.
  multiply_octet(step, next_step, 0), multiply_octet(step, next_step, 1);
  multiply_octet(step, next_step, 2), multiply_octet(step, next_step, 3);
}

void end_sums() {}

vec4 fragment(uint r, uint t) { return vec4(sums[r][t][0], sums[r][t][1], sums[r][t][2], sums[r][t][3]); }
float code_divisor() { return half_code_divisor(); }
