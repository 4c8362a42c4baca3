#version 460
// Widens a half float, so that the host can see whether subnormal ones survive: the decoder and GGUF's scales need
// them.
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(push_constant) uniform Job {
  uint64_t widened;
  uint bits;
}
job;

void main() {
  if (invocation() == 0) Floats(job.widened).at[0] = unpackHalf2x16(job.bits).x;
}
