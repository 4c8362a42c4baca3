// What a workgroup of any product kernel is to do, and where its results go.
//
// The grid is (blocks of weight rows, runs of tokens, parts of K). A dense product cuts its runs from one range of
// tokens. A routed one reads them from a list that the host sorted by expert, so no workgroup searches or idles.

layout(constant_id = 2) const uint ROW_TILES = 1;  // For each team, or for the workgroup of a kernel without teams.
layout(constant_id = 3) const uint TOKENS = 8;     // Likewise.
const uint CELLS = 2 * ROW_TILES;  // The most that an invocation holds: this step's, then the next one's.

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
  uint row_tiles, steps;
  uint teams_m, teams_k;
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
layout(buffer_reference, buffer_reference_align = 4) nonprivate buffer Partials { float at[]; };
layout(buffer_reference, buffer_reference_align = 8) nonprivate buffer Partials2 { vec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) nonprivate buffer Partials4 { vec4 at[]; };

Run run;
uint first_step, end_step;

bool routed() { return job.runs != 0; }
bool split() { return gl_NumWorkGroups.z > 1; }

void find_run(uint width) {
  if (routed()) {
    run = Runs(job.runs).at[gl_WorkGroupID.y];
  } else {
    const uint skipped = gl_WorkGroupID.y * width;
    run = Run(job.matrix, job.scale, job.first + skipped, min(width, job.count - skipped));
  }
  first_step = split() ? job.steps * gl_WorkGroupID.z / gl_NumWorkGroups.z : 0;
  end_step = split() ? job.steps * (gl_WorkGroupID.z + 1) / gl_NumWorkGroups.z : job.steps;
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
vec2 row_ranges(uint even_row) { return load_range_factors(run.matrix, min(even_row, job.row_tiles * TILE_ROWS - 2)); }
float token_range(uint token) { return Floats(job.token_ranges).at[input_of(token)]; }

// Four activations where x is F32. A row is padded to a whole unit only, so the rest of its last step is made up here.
vec4 load_floats(uint input_row, uint k) {
  return k < job.x_stride ? uintBitsToFloat(Words4(job.x).at[(input_row * job.x_stride + k) / 4]) : vec4(0);
}

// Undoes the range factors, whose roots multiply to `roots`, and applies the matrix's own scale.
#define RESTORED(sums, roots, code_divisor) ((sums) * (roots) * ((roots) * (run.scale * (code_divisor))))

uint64_t bias_address() { return tile_address(run.matrix, job.row_tiles, job.steps, job.row_tiles); }
uint64_t result_address(uint token) { return job.y + uint64_t(route_of(token).y) * (4 * job.y_stride); }
uint64_t partial_address(uint part, uint token) {
  return job.partials + uint64_t(part * job.routed_tokens + run.first + token) * (4 * job.y_stride);
}

// Where this workgroup's sums for a token go: into the result, or among the partial sums if K is split.
uint64_t destination(uint token) { return split() ? partial_address(gl_WorkGroupID.z, token) : result_address(token); }
bool adds_bias() { return job.add_bias != 0 && gl_WorkGroupID.z == 0; }

void store_pair(uint64_t row_of_sums, uint even_row, vec2 sums) {
  if (even_row >= job.row_tiles * TILE_ROWS) return;
  if (adds_bias()) sums += Floats2(bias_address()).at[even_row / 2];
  Partials2(row_of_sums).at[even_row / 2] = sums;
}

shared bool arrived_last;

// The last workgroup of a split to finish adds up all parts, always in the same order. That saves a dispatch and a
// barrier, and needs neither floating-point atomics nor one workgroup to wait for another.
void join_parts(uint first_row, uint rows) {
  if (!split()) return;
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeDevice, gl_StorageSemanticsBuffer,
                 gl_SemanticsRelease | gl_SemanticsMakeAvailable);
  if (invocation() == 0) {
    const uint counter = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    arrived_last = atomicAdd(Arrivals(job.arrivals).at[counter], 1, gl_ScopeDevice, gl_StorageSemanticsBuffer,
                             gl_SemanticsAcquireRelease) == gl_NumWorkGroups.z - 1;
    if (arrived_last) Arrivals(job.arrivals).at[counter] = 0;
  }
  barrier();
  if (!arrived_last) return;
  memoryBarrier(gl_ScopeDevice, gl_StorageSemanticsBuffer, gl_SemanticsAcquire | gl_SemanticsMakeVisible);

  const uint quads = min(rows, job.row_tiles * TILE_ROWS - first_row) / 4, total = quads * run.count;
  for (uint i = invocation(); i < total; i += 2 * gl_WorkGroupSize.x) {
    // Eight loads at a time, because this loop is nothing but waiting for them.
    const uvec2 item = uvec2(i, min(i + gl_WorkGroupSize.x, total - 1)), token = item / quads;
    const uvec2 quad = first_row / 4 + item - token * quads;
    vec4 sums[2] = {vec4(0), vec4(0)};
    for (uint part = 0; part < gl_NumWorkGroups.z; part += 4) {
      vec4 loaded[8];
      UNROLLED(j, 8) {
        const uint from = part + j / 2;
        loaded[j] = from < gl_NumWorkGroups.z ? Partials4(partial_address(from, token[j % 2])).at[quad[j % 2]] : vec4(0);
      }
      UNROLLED(j, 8) sums[j % 2] += loaded[j];
    }
    Floats4(result_address(token.x)).at[quad.x] = sums[0];
    if (i + gl_WorkGroupSize.x < total) Floats4(result_address(token.y)).at[quad.y] = sums[1];
  }
}
