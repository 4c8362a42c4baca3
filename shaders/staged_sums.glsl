// A team's sums as cooperative matrices of whatever shape and element ownership the device has. Where subgroups are
// smaller than a team, they take its matrices in turn.
layout(constant_id = 7) const uint MATRIX_M = 16;
layout(constant_id = 8) const uint MATRIX_N = 16;
layout(constant_id = 9) const uint MATRIX_K = 16;

const uint TEAM_ROWS = ROW_TILES * TILE_ROWS, TEAM_SUBGROUPS = LANES / SUBGROUP_SIZE;
const uint MATRICES_DOWN = TEAM_ROWS / MATRIX_M, MATRICES = MATRICES_DOWN * (TOKENS / MATRIX_N);
const uint MY_MATRICES = (MATRICES + TEAM_SUBGROUPS - 1) / TEAM_SUBGROUPS;
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor, BY_COLUMNS = gl_CooperativeMatrixLayoutColumnMajor;

#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

Sums sums[MY_MATRICES];
shared float staged_sums[TEAMS * TEAM_ROWS * TOKENS];

// The first row and token of this subgroup's i-th matrix, counted through the workgroup's shared arrays.
bool find_matrix(uint i, out uint row, out uint token) {
  const uint matrix = i * TEAM_SUBGROUPS + gl_SubgroupID % TEAM_SUBGROUPS;
  row = team * TEAM_ROWS + matrix % MATRICES_DOWN * MATRIX_M;
  token = team * TOKENS + matrix / MATRICES_DOWN * MATRIX_N;
  return matrix < MATRICES;
}

uint my_row(uint row_tile, uint side) { return team * TEAM_ROWS + row_tile * TILE_ROWS + lane / 4 * 2 + side; }
uint my_token(uint token_tile) { return team * TOKENS + 8 * token_tile + lane / 4; }

void clear_sums() {
  fetch_tokens(true);
  UNROLLED(i, MY_MATRICES) sums[i] = Sums(0);
}

void end_sums() {
  UNROLLED(i, MY_MATRICES) {
    uint row, token;
    if (find_matrix(i, row, token)) coopMatStore(sums[i], staged_sums, row * TOKENS + token % TOKENS, TOKENS, BY_ROWS);
  }
  team_barrier();
}

vec4 fragment(uint row_tile, uint token_tile) {
  const uint at = my_row(row_tile, 0) * TOKENS + 8 * token_tile + lane % 4 * 2;
  return vec4(staged_sums[at], staged_sums[at + 1], staged_sums[at + TOKENS], staged_sums[at + TOKENS + 1]);
}
