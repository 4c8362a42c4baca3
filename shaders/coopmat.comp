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

// How activations reach a team.
const uint FEED_DIRECT = 0;  // Each team loads its own fragments, an octet ahead.
const uint FEED_SHARED = 1;  // All teams have the same tokens and steps, and load them together, a step ahead.
const uint FEED_FLOATS = 2;  // Each team converts F32 itself, which for a few tokens is cheaper than a pass.
const uint FEED_LATE = 3;
layout(constant_id = 6) const uint FEED = FEED_DIRECT;
layout(constant_id = 41) const bool ROWS_OUTER = false;
layout(constant_id = 42) const bool CONTIGUOUS = false;

#define Weights coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define Tokens coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>

Sums sums[ROW_TILES][TOKEN_TILES];

void multiply_octets(inout Sums into, uvec4 even_row, uvec4 odd_row, uvec4 x, uint h) {
    Weights weights;
    Tokens tokens;
    UNROLLED(i, 4) {
      weights[i] = unpackFloat2x16(even_row[2 * h + i / 2])[i % 2];
      weights[4 + i] = unpackFloat2x16(odd_row[2 * h + i / 2])[i % 2];
      tokens[i] = unpackFloat2x16(x[2 * h + i / 2])[i % 2];
    }
    into = coopMatMulAdd(weights, tokens, into);
}

const uint SHARED_LOADS = (TOKEN_TILES + TEAMS - 1) / TEAMS;
const uint LOADS = FEED == FEED_SHARED ? SHARED_LOADS : TOKEN_TILES;
uint x_index[LOADS];
uvec4 next_x[LOADS];
shared uvec4 shared_x[FEED == FEED_SHARED ? 2 * 4 * TOKEN_TILES * LANES : FEED == FEED_FLOATS ? TEAMS * 4 * 36 : 1];

uvec4 load_x(uint i, uint step, uint octet) {
  if (CONTIGUOUS && FEED != FEED_SHARED) {
    return Words4(job.x + 16 * uint64_t(x_index[0] + (i * job.steps + step) * FRAGMENT_STEP_STRIDE)).at[octet * FRAGMENT_OCTET_STRIDE];
  }
  return Words4(job.x + 16 * uint64_t(x_index[i] + step * FRAGMENT_STEP_STRIDE)).at[octet * FRAGMENT_OCTET_STRIDE];
}

uint shared_slot(uint step, uint octet, uint token_tile) { return ((step % 2 * 4 + octet) * TOKEN_TILES + token_tile) * LANES + lane; }

void fetch_shared(uint step, uint octet) {
  UNROLLED(i, LOADS) if (TOKEN_TILES % TEAMS == 0 || i * TEAMS + team < TOKEN_TILES) next_x[i] = load_x(i, step, octet);
}

void publish_shared(uint step, uint octet) {
  UNROLLED(i, LOADS) if (TOKEN_TILES % TEAMS == 0 || i * TEAMS + team < TOKEN_TILES) shared_x[shared_slot(step, octet, i * TEAMS + team)] = next_x[i];
}

const uint FLOAT_TOKENS = FEED == FEED_FLOATS ? TOKENS : 1;
uint float_inputs[FLOAT_TOKENS];
vec4 next_floats[FLOAT_TOKENS];
uint largest[FLOAT_TOKENS];
vec2 my_ranges;

void fetch_floats(uint step) {
  UNROLLED(t, FLOAT_TOKENS) if (t == 0 || first_token + t < run.count) next_floats[t] = load_floats(float_inputs[t], step * STEP + 4 * lane);
}

// A token's range follows the largest magnitude so far, and the sums are scaled down whenever that grows.
void convert_floats() {
  const vec2 before = my_ranges;
  subgroupBarrier();
  UNROLLED(t, FLOAT_TOKENS) {
    if (t > 0 && first_token + t >= run.count) continue;
    largest[t] = subgroupMax(max(largest[t], magnitude_bits(next_floats[t])));
    const float range = range_factor(largest[t]);
    if (lane % 4 == t / 2) my_ranges[t % 2] = range;
    const vec4 x = next_floats[t] * range;
    const uvec2 mine = uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
    const uvec2 neighbours = subgroupShuffleXor(mine, 1);
    if (lane % 2 == 0) shared_x[(team * 4 + lane / 2 % 4) * 36 + 4 * t + lane / 8] = uvec4(mine, neighbours);
  }
  subgroupBarrier();
  const vec2 change = intBitsToFloat(max(floatBitsToInt(my_ranges) - floatBitsToInt(before) + (127 << 23), 0));
  UNROLLED(r, ROW_TILES) UNROLLED(i, 4) sums[r][0][i] *= change[i % 2];
}

void begin_sums(uint step) {
  UNROLLED(r, ROW_TILES) UNROLLED(t, TOKEN_TILES) sums[r][t] = Sums(0);
  if (FEED == FEED_FLOATS) {
    UNROLLED(t, FLOAT_TOKENS) float_inputs[t] = input_of(first_token + t), largest[t] = 0;
    my_ranges = vec2(range_factor(0));
    fetch_floats(step);
    return;
  }
  UNROLLED(i, LOADS) {
    const uint token_tile = FEED == FEED_SHARED ? i * TEAMS + team : i;
    x_index[i] = fragment_index(input_of(first_token + 8 * token_tile + lane / 4), job.steps, lane % 4);
    if (FEED == FEED_DIRECT) next_x[i] = load_x(i, step, 0);
  }
  if (FEED == FEED_SHARED) UNROLLED(octet, 4) fetch_shared(step, octet), publish_shared(step, octet);
}

uvec4 take_x(uint t, uint step, uint next_step, uint octet) {
  if (FEED == FEED_SHARED) return shared_x[shared_slot(step, octet, t)];
  if (FEED == FEED_FLOATS) return shared_x[(team * 4 + octet) * 36 + lane];
  if (FEED == FEED_LATE) return load_x(t % LOADS, step, octet);
  const uvec4 x = next_x[t % LOADS];
  next_x[t % LOADS] = load_x(t % LOADS, octet == 3 ? next_step : step, (octet + 1) % 4);
  return x;
}

void multiply_step(uint step, uint next_step, bool live) {
  if (FEED == FEED_SHARED) barrier();
  if (FEED == FEED_FLOATS) convert_floats(), fetch_floats(next_step);
  UNROLLED(octet, 4) {
    if (FEED == FEED_SHARED) fetch_shared(next_step, octet);
    uvec4 weights[ROW_TILES][2], x[TOKEN_TILES];
    if (ROWS_OUTER) UNROLLED(t, TOKEN_TILES) x[t] = take_x(t, step, next_step, octet);
    UNROLLED(r, ROW_TILES) {
      UNROLLED(side, 2) weights[r][side] = half_octet(Unit(r, side), octet, ranges[r][side]);
      if (octet == 3) release_cell(r, next_step);
      if (ROWS_OUTER) UNROLLED(h, 2) UNROLLED(t, TOKEN_TILES) multiply_octets(sums[r][t], weights[r][0], weights[r][1], x[t], h);
    }
    if (!ROWS_OUTER) UNROLLED(t, TOKEN_TILES) {
      x[t] = take_x(t, step, next_step, octet);
      UNROLLED(h, 2) UNROLLED(r, ROW_TILES) multiply_octets(sums[r][t], weights[r][0], weights[r][1], x[t], h);
    }
    if (FEED == FEED_SHARED) publish_shared(step + 1, octet);
  }
}

void end_sums() {}

vec4 fragment(uint r, uint t) { return vec4(sums[r][t][0], sums[r][t][1], sums[r][t][2], sums[r][t][3]); }
vec2 fragment_token_ranges(uint t) { return FEED == FEED_FLOATS ? my_ranges : prepared_token_ranges(t); }
float code_divisor() { return half_code_divisor(); }
