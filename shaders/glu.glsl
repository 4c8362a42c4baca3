// The gated activations of an FFN, numbered as Activation in kernels/formats/operation.h.
const uint SWIGLU = 0, GEGLU = 1, GEGLU_ERF = 2, GEGLU_QUICK = 3, REGLU = 4, SWIGLU_OAI = 5;

vec4 sigmoid(vec4 z) { return 1 / (1 + exp(-z)); }

// The normal distribution function, from the Chebyshev fit to erfc in Numerical Recipes (relative error 1.2e-7).
vec4 normal_cdf(vec4 z) {
  const float FIT[10] = {0.17087277,  -0.82215223, 1.48851587, -1.13520398, 0.27886807,
                         -0.18628806, 0.09678418,  0.37409196, 1.00002368,  -1.26551223};
  const vec4 t = 1 / (1 + abs(z) * 0.35355339);
  vec4 series = vec4(0);
  UNROLLED(i, 10) series = fma(series, t, vec4(FIT[i]));
  const vec4 tail = 0.5 * t * exp(series - 0.5 * z * z);
  return mix(1 - tail, tail, lessThan(z, vec4(0)));
}

// Comparisons rather than min and max, which may swallow a NaN.
vec4 at_most(vec4 values, float limit) { return mix(values, vec4(limit), greaterThan(values, vec4(limit))); }
vec4 at_least(vec4 values, float limit) { return mix(values, vec4(limit), lessThan(values, vec4(limit))); }

vec4 glu(uint activation, vec4 gate, vec4 up) {
  switch (activation) {
    case SWIGLU:
      return gate * sigmoid(gate) * up;
    case GEGLU:  // (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel.
      return gate * sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up;
    case GEGLU_ERF:
      return gate * normal_cdf(gate) * up;
    case GEGLU_QUICK:
      return gate * sigmoid(1.702 * gate) * up;
    case REGLU:
      return at_least(gate, 0) * up;
    default:
      return at_most(gate, 7) * sigmoid(1.702 * at_most(gate, 7)) * (at_least(at_most(up, 7), -7) + 1);
  }
}
