// What a workgroup of any product kernel is to do, and where its results go.
//
// The grid is (blocks of weight rows, runs of tokens, parts of K). A dense product cuts its runs from one range of
// tokens. A routed one reads them from a list that the host sorted by expert, so no workgroup searches or idles.

layout(constant_id = 2) const uint ROW_TILES = 1;  // For each team, or for the workgroup if it has no teams.
layout(constant_id = 3) const uint TOKENS = 8;     // The longest run.
// Whether the next step's cells have registers of their own, or reuse this step's once those are decoded.
layout(constant_id = 4) const bool DOUBLE_BUFFERED = false;
const uint CELLS = ROW_TILES * (DOUBLE_BUFFERED ? 2 : 1);

#include "decode.glsl"

layout(push_constant) uniform Job {
  uint64_t x;
  uint64_t token_ranges;  // A range factor for each input, where x holds half floats or integers.
  uint64_t y;
  uint64_t partials;  // [parts of K, routed_tokens, y_stride]
  uint64_t arrivals;  // A counter for each workgroup of one part, zero between dispatches.
  uint64_t runs;      // 0 for a dense product, which has `matrix`, `scale`, `first` and `count` instead.
  uint64_t routes;    // For each routed token, its row of x and its row of y.
  uint64_t table;
  uint64_t matrix;
  float scale;
  uint first, count;
  uint routed_tokens;
  uint x_stride, y_stride;  // In floats.
  uint row_tiles, steps, steps_per_part;
  uint log2_teams_k;
  uint add_bias;
}
job;

struct Run {
  uint64_t matrix;
  float scale;
  uint first, count;
};

layout(buffer_reference, buffer_reference_align = 8) restrict readonly buffer Runs { Run at[]; };
layout(buffer_reference, buffer_reference_align = 4) devicecoherent buffer Arrivals { uint at[]; };
layout(buffer_reference, buffer_reference_align = 4) devicecoherent buffer Partials { float at[]; };
layout(buffer_reference, buffer_reference_align = 8) devicecoherent buffer Partials2 { vec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) devicecoherent buffer Partials4 { vec4 at[]; };

Run run;
uint first_step, end_step;

bool routed() { return job.runs != 0; }
bool split() { return gl_NumWorkGroups.z > 1; }

void find_run() {
  const uint skipped = gl_WorkGroupID.y * TOKENS;
  run = routed() ? Runs(job.runs).at[gl_WorkGroupID.y]
                 : Run(job.matrix, job.scale, job.first + skipped, min(TOKENS, job.count - skipped));
  first_step = gl_WorkGroupID.z * job.steps_per_part;
  end_step = min(first_step + job.steps_per_part, job.steps);
}

// Tokens and rows past the edge repeat the last one and are not stored, which keeps bounds checks out of the K loop.
uvec2 route_of(uint token) {
  const uint position = run.first + min(token, run.count - 1);
  return routed() ? Words2(job.routes).at[position] : uvec2(position);
}

uint input_of(uint token) { return route_of(token).x; }
uint64_t row_tile_address(uint row_tile) {
  return tile_address(run.matrix, job.row_tiles, job.steps, min(row_tile, job.row_tiles - 1));
}
uint last_even_row() { return job.row_tiles * TILE_ROWS - 2; }
vec2 row_ranges(uint even_row) { return load_range_factors(run.matrix, min(even_row, last_even_row())); }

// Four activations where x is F32. A row is padded to a whole unit only, so the rest of its last step is made up here.
vec4 load_floats(uint input_row, uint k) {
  return k < job.x_stride ? uintBitsToFloat(Words4(job.x + uint64_t(input_row * job.x_stride + k) * 4).at[0]) : vec4(0);
}

// Invocation t fetches what storing token t takes before the K loop, and shares it after, so that nobody waits for it.
uint my_token_output;
float my_token_range;
shared uint token_outputs[(TOKENS + 7) / 8 * 8];
shared float token_ranges[(TOKENS + 7) / 8 * 8];

void fetch_tokens(bool have_ranges) {
  const uvec2 route = route_of(invocation());
  my_token_output = route.y;
  my_token_range = have_ranges ? uintBitsToFloat(Words(job.token_ranges).at[route.x]) : 1;
}

void share_tokens() {
  if (invocation() < token_ranges.length())
    token_outputs[invocation()] = my_token_output, token_ranges[invocation()] = my_token_range;
  barrier();
}

// Zero unless this workgroup is the one to add it.
vec2 row_biases(uint even_row) {
  if (job.add_bias == 0 || gl_WorkGroupID.z != 0) return vec2(0);
  const uint64_t biases = tile_address(run.matrix, job.row_tiles, job.steps, job.row_tiles);
  return uintBitsToFloat(Words2(biases).at[min(even_row, last_even_row()) / 2]);
}

// Undoes the range factors of two rows and a token, then applies the matrix's own scale and the biases.
vec2 restore(vec2 sums, vec2 row_ranges, float token_range, float code_divisor, vec2 biases) {
  // In any other order, an intermediate could leave F32's range while the result does not.
  const vec2 roots = times(vec2(range_root(row_ranges.x), range_root(row_ranges.y)), vec2(range_root(token_range)));
  return fma(times(sums, roots), times(roots, vec2(run.scale * code_divisor)), biases);
}

uint64_t row_address(uint64_t rows, uint row) { return rows + uint64_t(row) * uint64_t(4 * job.y_stride); }
uint partial_row(uint part, uint token) { return part * job.routed_tokens + run.first + token; }

// Where this workgroup's sums for a token go: into the result, or among the partial sums if K is split.
uint64_t destination(uint token) {
  return row_address(split() ? job.partials : job.y,
                     split() ? partial_row(gl_WorkGroupID.z, token) : token_outputs[token]);
}

void store_pair(uint token, uint even_row, vec2 sums) {
  const uint64_t row = destination(token);
  if (token < run.count && even_row <= last_even_row()) Partials2(row).at[even_row / 2] = sums;
}

shared bool arrived_last;

void buffer_barrier() {
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared,
                 gl_SemanticsAcquireRelease);
}

// The last workgroup of a split to finish adds up all parts, always in the same order. That saves a dispatch and a
// barrier, and needs neither floating-point atomics nor one workgroup to wait for another.
void join_parts(uint first_row, uint rows) {
  if (!split()) return;
  buffer_barrier();
  if (invocation() == 0) {
    const uint counter = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    const bool last = atomicAdd(Arrivals(job.arrivals).at[counter], 1, gl_ScopeDevice, gl_StorageSemanticsBuffer,
                                gl_SemanticsAcquireRelease) == gl_NumWorkGroups.z - 1;
    if (last) Arrivals(job.arrivals).at[counter] = 0;
    arrived_last = last;
  }
  buffer_barrier();
  if (!arrived_last) return;

  const uint quads = rows / 4, total = quads * run.count, last_quad = job.row_tiles * TILE_ROWS / 4 - 1;
  for (uint i = invocation(); i < total; i += 2 * gl_WorkGroupSize.x) {
    // Eight loads at a time, because this loop is nothing but waiting for them.
    const uvec2 item = uvec2(i, i + gl_WorkGroupSize.x), token = item / quads, quad = first_row / 4 + item % quads;
    const bvec2 wanted = bvec2(quad.x <= last_quad, quad.y <= last_quad && item.y < total);
    vec4 sums[2] = {vec4(0), vec4(0)};
    [[dont_unroll]] for (uint part = 0; part < gl_NumWorkGroups.z; part += 4) {
      vec4 loaded[4][2];
      UNROLLED(j, 4)
        UNROLLED(h, 2) {
          const uint64_t row = row_address(job.partials, partial_row(part + j, token[h]));
          loaded[j][h] = wanted[h] && part + j < gl_NumWorkGroups.z ? Partials4(row).at[quad[h]] : vec4(0);
        }
      UNROLLED(j, 4)
        UNROLLED(h, 2) sums[h] += loaded[j][h];
    }
    UNROLLED(h, 2)
      if (wanted[h]) Floats4(row_address(job.y, token_outputs[token[h]])).at[quad[h]] = sums[h];
  }
}
