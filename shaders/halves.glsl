// Weights as half floats, for the matrix units: one or two packed instructions for each pair.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

// Codes are held divided by this, which leaves scales the whole range of a half float.
float half_code_divisor() { return CODES_ARE_LINEAR ? 1024 : raw_to_code(0); }

// weight = (code - zero) * scale + rest.
struct HalfScale {
  float exact;  // For weights that are wider than a half float before they are scaled.
  f16vec2 scale, minus_zero, rest;
};

// Where a type has offsets, code * scale + offset cancels for the weights near zero, and rounding both terms would cost
// those weights most of their bits. Counting from the code nearest to zero leaves each error relative to its weight.
HalfScale half_scale(vec2 scale, float range) {
  const float largest = float((1 << LINEAR_BITS % 32) - 1);
  const float zero = !OFFSETS ? CODE_ZERO : scale.x == 0 ? 0 : roundEven(clamp(-scale.y / scale.x, 0, largest));
  // An instruction takes one constant, and NVIDIA's compiler rebuilds a second one at every use. Mixing in a bit that
  // is always clear in a power of two makes this one a register.
  const uint minus_zero = packFloat2x16(f16vec2(zero / -1024)) | (OFFSETS ? 0 : floatBitsToUint(range) & 0x10000);
  return HalfScale(scale.x, f16vec2(scale.x), unpackFloat2x16(minus_zero), f16vec2(fma(zero, scale.x, scale.y) / 1024));
}

f16vec2 half_codes(Unit unit, uint pair, f16vec2 minus_zero) {
  const f16vec2 raw = unpackFloat2x16(raw_pair(unit, pair));
  return CODES_ARE_LINEAR ? fma(raw, f16vec2(raw_to_code(pair) / 1024), minus_zero) : raw;
}

f16vec2 half_pair(Unit unit, uint pair, HalfScale scale) {
  if (CODE == CODE_BF16 || CODE == CODE_F32) return f16vec2(float_pair(unit, pair, vec2(scale.exact)));
  const f16vec2 codes = half_codes(unit, pair, scale.minus_zero);
  return !QUANTIZED ? codes : OFFSETS ? fma(codes, scale.scale, scale.rest) : codes * scale.scale;
}

HalfScale group_half_scale(Unit unit, uint octet, float range) {
  return half_scale(group_scale(unit, octet * GROUPS / 4, range), range);
}

// Eight consecutive weights of a unit.
uvec4 half_octet(Unit unit, uint octet, HalfScale scale) {
  uvec4 pairs;
  UNROLLED(i, 4) pairs[i] = packFloat2x16(half_pair(unit, 4 * octet + i, scale));
  return pairs;
}
