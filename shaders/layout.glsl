// How resident weights lie in memory; kernels/layout/layout.h is the other half of this agreement.
//
// A tile is 16 rows by one step of 128 columns. A unit is 32 consecutive weights of a row, and a cell is the two units
// of neighbouring rows that one of 32 lanes loads, so a lane decodes each scale once and shares it with nobody.
//
//                 k 0..31  32..63  64..95  96..127
//   rows  0, 1    lane 0     1       2       3          A tile's planes, each ordered by lane:
//   rows  2, 3       4       5       6       7            codes     UNIT_WORDS words a unit, 16 bytes at a time
//      ...                                                tails     TAIL_BITS a unit: high index bits, then scale
//      fields
//   rows 14, 15     28      29      30      31            factors   FACTORS half floats a row

const uint TILE_ROWS = 16, STEP = 128, LANES = 32;

// clang-format off
const uint CODE_LINEAR = 0, CODE_FP4 = 1, CODE_NIBBLE_TABLE = 2, CODE_SIGNED_GRID = 3, CODE_TERNARY_GRID = 4,
           CODE_F16 = 5, CODE_BF16 = 6, CODE_F32 = 7;
const uint FIELD_NONE = 0, FIELD_HALF = 1, FIELD_UNSIGNED = 2, FIELD_SIGNED = 3, FIELD_ODD = 4, FIELD_E8M0 = 5,
           FIELD_UE4M3 = 6;

layout(constant_id = 10) const uint CODE = CODE_LINEAR;
layout(constant_id = 11) const uint UNIT_WORDS = 4;   // Which is also the bits of a code.
layout(constant_id = 12) const uint CODE_STEP = 1;    // A linear code is its stored number * CODE_STEP - CODE_ZERO.
layout(constant_id = 13) const uint CODE_ZERO = 8;
layout(constant_id = 14) const uint INDEX_BITS = 0;   // Of a unit's tail, those that belong to its grid indices.
layout(constant_id = 15) const uint TABLE_WORDS = 0;
layout(constant_id = 16) const uint FIELD = FIELD_HALF;
layout(constant_id = 17) const uint FIELD_BITS = 16;
layout(constant_id = 18) const uint GROUPS = 1;       // Scales in a unit.
layout(constant_id = 19) const bool OFFSETS = false;
layout(constant_id = 20) const uint FACTORS = 0;      // Two are the scales' and the offsets', or else one for each 64 k.
layout(constant_id = 21) const uint SCALE_SHIFT = 0;
// clang-format on

const uint CELL_WORDS = 2 * UNIT_WORDS;
const uint TAIL_BITS = INDEX_BITS + FIELD_BITS * GROUPS * (OFFSETS ? 2 : 1);
// Tails of 12 or 24 bits lie in two planes, so that none straddles a word.
const uint HIGH_TAIL_BITS = TAIL_BITS % 3 == 0 ? TAIL_BITS / 3 : 0, LOW_TAIL_BITS = TAIL_BITS - HIGH_TAIL_BITS;
const uint LOW_TAILS_AT = 4 * LANES * CELL_WORDS, HIGH_TAILS_AT = LOW_TAILS_AT + 8 * LOW_TAIL_BITS;
const uint FACTORS_AT = LOW_TAILS_AT + 8 * TAIL_BITS, TILE_BYTES = FACTORS_AT + 2 * TILE_ROWS * FACTORS;

// Everything of a cell but its codes, as loaded. Nothing is computed from it yet, so a prefetch does not wait.
struct Trimmings {
  uvec2 low_tails;
  uint high_tails;
  uvec2 factors;
};

// With the step added last, each plane's address costs one multiply-add in the K loop.
uint64_t in_tile(uint64_t row_of_tiles, uint offset, uint step) {
  return row_of_tiles + offset + uint64_t(step) * uint64_t(TILE_BYTES);
}

Trimmings load_trimmings(uint64_t tiles, uint step, uint lane) {
  Trimmings loaded = Trimmings(uvec2(0), 0, uvec2(0));
  const uint64_t low = in_tile(tiles, lane * LOW_TAIL_BITS / 16 * 4, step) + LOW_TAILS_AT;
  const uint64_t high = in_tile(tiles, lane * HIGH_TAIL_BITS / 16 * 4, step) + HIGH_TAILS_AT;
  const uint64_t factors = in_tile(tiles, lane / 4 * 4 * FACTORS, step) + FACTORS_AT;
  if (LOW_TAIL_BITS == 32) {
    loaded.low_tails = Words2(low).at[0];
  } else if (LOW_TAIL_BITS > 0) {
    loaded.low_tails.x = Words(low).at[0];
  }
  if (HIGH_TAIL_BITS > 0) loaded.high_tails = Words(high).at[0];
  if (FACTORS == 1) loaded.factors.x = Words(factors).at[0];
  if (FACTORS == 2) loaded.factors = Words2(factors).at[0];
  return loaded;
}

const uint WHOLE_CHUNKS = CELL_WORDS / 4;

// In both forms of Unit, `side` is 0 for a cell's even row and 1 for its odd row.
#ifdef CELLS_STAY_IN_MEMORY

// For a kernel that is asked for one weight at a time, and so cannot hold a cell in registers.
struct Unit {
  uint64_t tile;
  uint lane, side;
};

uint lane_of(Unit unit) { return unit.lane; }
Trimmings trimmings_of(Unit unit) { return load_trimmings(unit.tile, 0, unit.lane); }

uint code_word(Unit unit, uint word) {
  const uint i = unit.side * UNIT_WORDS + word;
  return Words(unit.tile).at[i / 4 * 4 * LANES + unit.lane * (i / 4 < WHOLE_CHUNKS ? 4 : 2) + i % 4];
}

#else

struct Unit {
  uint cell, side;
};

const uint CHUNKS = (CELL_WORDS + 3) / 4;
uint lane;
uvec4 cell_codes[CELLS][CHUNKS];
Trimmings cell_trimmings[CELLS];

void load_cell(uint cell, uint64_t tiles, uint step) {
  UNROLLED(chunk, WHOLE_CHUNKS) cell_codes[cell][chunk] = Words4(in_tile(tiles, 16 * lane, step)).at[chunk * LANES];
  if (CHUNKS > WHOLE_CHUNKS)
    cell_codes[cell][CHUNKS - 1].xy = Words2(in_tile(tiles, 8 * lane, step)).at[2 * LANES * WHOLE_CHUNKS];
  cell_trimmings[cell] = load_trimmings(tiles, step, lane);
}

void copy_cell(uint to, uint from) {
  UNROLLED(chunk, CHUNKS) cell_codes[to][chunk] = cell_codes[from][chunk];
  cell_trimmings[to] = cell_trimmings[from];
}

uint lane_of(Unit unit) { return lane; }
Trimmings trimmings_of(Unit unit) { return cell_trimmings[unit.cell]; }

uint code_word(Unit unit, uint word) {
  const uint i = unit.side * UNIT_WORDS + word;
  return cell_codes[unit.cell][i / 4][i % 4];
}

#endif

uint bits_of(uint word, uint first, uint count) { return bitfieldExtract(word, int(first), int(count)); }

uint tail_of(Unit unit) {
  const Trimmings trimmings = trimmings_of(unit);
  if (LOW_TAIL_BITS == 32) return trimmings.low_tails[unit.side];
  const uint index = 2 * lane_of(unit) + unit.side;
  const uint low =
      bits_of(trimmings.low_tails.x, LOW_TAIL_BITS * (LOW_TAIL_BITS == 16 ? unit.side : index) % 32, LOW_TAIL_BITS);
  if (HIGH_TAIL_BITS == 0) return low;
  return low | bits_of(trimmings.high_tails, HIGH_TAIL_BITS * index % 32, HIGH_TAIL_BITS) << LOW_TAIL_BITS % 32;
}

// A matrix is a range factor for each row, as the upper half of a float, then its tiles row by row, then any bias.
vec2 load_range_factors(uint64_t matrix, uint even_row) {
  const uint both = Words(matrix).at[even_row / 2];
  return uintBitsToFloat(uvec2(both << 16, both & 0xFFFF0000u));
}

uint64_t tile_address(uint64_t matrix, uint row_tiles, uint steps, uint row_tile) {
  return matrix + row_tiles * 2 * TILE_ROWS + uint64_t(row_tile * steps) * TILE_BYTES;
}
