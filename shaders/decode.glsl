// The decoder that all kernels share: a code reader and a scale reader, each chosen by the layout's constants.
//
// Codes come two at a time, as "raw" half floats made with masks and shifts alone. That works because a half float
// whose bits are a number n below 2048 is exactly n * 2^-24. A code is raw * raw_to_code(pair) - CODE_ZERO.
#include "layout.glsl"

const uint BOTH_HALVES = 0x10001u;
const uint LINEAR_BITS = CODE == CODE_TERNARY_GRID ? 4 : UNIT_WORDS;
const bool CODES_ARE_LINEAR = CODE == CODE_LINEAR || CODE == CODE_TERNARY_GRID;
const bool QUANTIZED = CODE < CODE_F16;

shared uvec2 table[TABLE_WORDS > 0 ? TABLE_WORDS / 2 : 1];

uint table_word(uint index) { return table[index / 2][index % 2]; }

void load_table(uint64_t source) {
  if (TABLE_WORDS == 0) return;
  UNROLLED(turn, (TABLE_WORDS / 4 + gl_WorkGroupSize.x - 1) / gl_WorkGroupSize.x) {
    const uint i = turn * gl_WorkGroupSize.x + invocation();
    if (i < TABLE_WORDS / 4) {
      const uvec4 words = Words4(source).at[i];
      table[2 * i] = words.xy, table[2 * i + 1] = words.zw;
    }
  }
  barrier();
}

// The low halves of a unit's words are one stream of bits holding its even codes; the high halves hold the odd ones.
// A pair is left where it lies if that is within 11 bits, or after one shift by 8 that its neighbours share.
uint linear_position(uint pair) {
  const uint at = pair * LINEAR_BITS % 16;
  return at + LINEAR_BITS <= 11 ? at : at >= 8 && at + LINEAR_BITS <= 16 ? at - 8 : 0;
}

uint linear_pair(uint word, uint next_word, uint pair) {
  const uint at = pair * LINEAR_BITS % 16, position = linear_position(pair), here = min(LINEAR_BITS, 16 - at);
  const uint first = word >> (at - position) & (((1 << here) - 1) * BOTH_HALVES << position);
  return first | next_word << here & ((1 << LINEAR_BITS) - (1 << here)) * BOTH_HALVES;
}

// E2M1's three low bits, put where a half float's exponent meets its mantissa, are its value times 2^-14.
uint fp4_pair(uint word, uint pair) {
  const uint sign_shift = pair == 0 ? 0 : pair == 1 ? 3 : pair - 1;
  return word << 3 * pair & 0x0E00 * BOTH_HALVES | word << sign_shift & 0x8000 * BOTH_HALVES;
}

// A unit's first words hold the low byte of each grid index, and its tail the bits above.
uint grid_index(Unit unit, uint entry, uint high_bits) {
  const uint low = bits_of(code_word(unit, entry / 4), entry % 4 * 8, 8);
  return low | bits_of(tail_of(unit), entry * high_bits, high_bits) << 8;
}

// The table has a byte for each magnitude, and the unit's last word a bit for each sign.
uint signed_grid_pair(Unit unit, uint pair) {
  const uint magnitudes = UNIT_WORDS == 2 ? table[grid_index(unit, pair / 4, INDEX_BITS / 4)][pair / 2 % 2]
                                          : table_word(grid_index(unit, pair / 2, INDEX_BITS / 8));
  const uint signs = code_word(unit, UNIT_WORDS - 1) << (15 - pair);
  return magnitudes >> pair % 2 * 8 & 0xFF * BOTH_HALVES | signs & 0x8000 * BOTH_HALVES;
}

// The table has eight linear codes, and a bit in the tail, for the octet or for the whole unit, adds one to each.
uint ternary_grid_word(Unit unit, uint octet) {
  const uint up = bits_of(tail_of(unit), 12 + (INDEX_BITS == 16 ? octet : 0), 1);
  return table_word(grid_index(unit, octet, 3)) + up * 0x11111111u;
}

// Codes 2 * pair and 2 * pair + 1 of a unit. The four pairs of an octet share their loads and lookups once inlined.
uint raw_pair(Unit unit, uint pair) {
  const uint word = code_word(unit, pair * UNIT_WORDS / 16);
  if (CODE == CODE_LINEAR) {
    return linear_pair(word, code_word(unit, ((pair + 1) * UNIT_WORDS - 1) / 16), pair);
  }
  if (CODE == CODE_FP4) return fp4_pair(word, pair % 4);
  if (CODE == CODE_NIBBLE_TABLE) return table_word(bits_of(word, pair % 4 * 8, 8));
  if (CODE == CODE_SIGNED_GRID) return signed_grid_pair(unit, pair);
  if (CODE == CODE_TERNARY_GRID) return linear_pair(ternary_grid_word(unit, pair / 4), 0, pair);
  return word;
}

float raw_to_code(uint pair) {
  if (CODES_ARE_LINEAR) return float(CODE_STEP << (24 - linear_position(pair)));
  return float(CODE == CODE_FP4            ? 1 << 15
               : CODE == CODE_NIBBLE_TABLE ? 1 << 10
               : CODE == CODE_SIGNED_GRID  ? 1 << 22
                                           : 1);
}

float field_times(uint field, float factor) {
  if (FIELD == FIELD_HALF) return unpackHalf2x16(field).x * factor;
  if (FIELD == FIELD_UNSIGNED) return float(field) * factor;
  if (FIELD == FIELD_SIGNED) return float(bitfieldExtract(int(field), 0, 8)) * factor;
  if (FIELD == FIELD_ODD) return float(2 * field + 1) * factor;
  if (FIELD == FIELD_UE4M3) return unpackHalf2x16(field << 7).x * (256 * factor);
  // E8M0 reaches beyond F32's normal numbers, so its exponent is added to that of the factor, a power of two.
  if (FIELD == FIELD_E8M0) return intBitsToFloat(max(int(field) - 128 + (floatBitsToInt(factor) >> 23), 0) << 23);
  return factor;
}

// A group's scale and offset, times the power of two `range`.
vec2 group_scale(Unit unit, uint group, float range) {
  vec2 factors = vec2(range / float(1 << SCALE_SHIFT));
  if (FACTORS == 1) factors *= unpackHalf2x16(trimmings_of(unit).factors.x)[unit.side];
  if (FACTORS == 2) factors *= unpackHalf2x16(trimmings_of(unit).factors[unit.side]);
  if (FACTORS == 2 && !OFFSETS) return vec2(lane_of(unit) % 4 < 2 ? factors.x : factors.y, 0);

  const uint tail = tail_of(unit), at = INDEX_BITS + group * FIELD_BITS;
  return vec2(field_times(bits_of(tail, at, FIELD_BITS), factors.x),
              OFFSETS ? field_times(bits_of(tail, at + GROUPS * FIELD_BITS, FIELD_BITS), factors.y) : 0);
}

// Two weights in F32, exactly as the CPU decodes them but for the range in `scale`.
vec2 float_pair(Unit unit, uint pair, vec2 scale) {
  if (CODE == CODE_F32) {
    return uintBitsToFloat(uvec2(code_word(unit, 2 * pair), code_word(unit, 2 * pair + 1))) * scale.x;
  }
  const uint raw = raw_pair(unit, pair);
  if (CODE == CODE_F16) return unpackHalf2x16(raw);
  if (CODE == CODE_BF16) return uintBitsToFloat(uvec2(raw << 16, raw & 0xFFFF0000u)) * scale.x;
  const vec2 slope = times(scale.xx, vec2(raw_to_code(pair)));
  if (!CODES_ARE_LINEAR) return unpackHalf2x16(raw) * slope;
  return fma(unpackHalf2x16(raw), slope, vec2(OFFSETS ? scale.y : -float(CODE_ZERO) * scale.x));
}

// F32 kernels need a row's range factor only where its weights lie near the ends of F32's own range.
vec2 float_range(vec2 range_factors) {
  const ivec2 bits = floatBitsToInt(range_factors);
  return intBitsToFloat(bits - clamp(bits, (127 - 60) << 23, (127 + 60) << 23) + (127 << 23));
}
