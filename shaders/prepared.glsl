// The forms in which inputs.comp leaves activations for the matrix kernels.
const uint FORM_FLOATS = 0, FORM_HALF_FRAGMENTS = 1, FORM_HALF_ROWS = 2, FORM_INT8 = 3;

// Half fragments are octets of 16 bytes, ordered [input / 8][step][octet of the unit][input % 8][unit]. So eight
// consecutive tokens are 512 contiguous bytes in lane order, and a gathered token still fills whole sectors.
const uint FRAGMENT_OCTET_STRIDE = 32, FRAGMENT_STEP_STRIDE = 4 * FRAGMENT_OCTET_STRIDE;

uint fragment_index(uint input_row, uint steps, uint unit) {
  return input_row / 8 * steps * FRAGMENT_STEP_STRIDE + input_row % 8 * 4 + unit;
}

// An int8 unit is 48 bytes: 32 codes, then floats for its scale and for the scaled sums of its two halves.
const uint INT8_UNIT_STRIDE = 3;

// Both operands of an integer product hold each four codes in the order 0, 2, 1, 3, which pairs give for free.
uint pack_int8(uint first_pair, uint second_pair) { return first_pair & 0x00FF00FFu | second_pair << 8 & 0xFF00FF00u; }
