// What every shader starts with. All memory is reached by device address, so there are no descriptors.
#pragma use_vulkan_memory_model
#extension GL_EXT_buffer_reference2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint SUBGROUP_SIZE = 32;

// clang-format off
layout(buffer_reference, buffer_reference_align = 4) restrict readonly buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 8) restrict readonly buffer Words2 { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Words4 { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Floats2 { vec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer Floats4 { vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 16) writeonly buffer OutWords4 { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) writeonly buffer OutWords2 { uvec2 at[]; };
// clang-format on

#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)

// Unlike gl_LocalInvocationIndex, this is sure to number a subgroup's invocations consecutively.
uint invocation() { return gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID; }

// A product that compilers may not regroup with its neighbours.
vec2 times(vec2 a, vec2 b) {
  precise vec2 product = a * b;
  return product;
}

uint magnitude_bits(vec4 values) {
  const uvec4 bits = floatBitsToUint(values) & 0x7FFFFFFFu;
  return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// Weight rows and tokens are each multiplied by a "range factor" that brings their largest magnitude just under 2^15,
// so that nothing overflows or vanishes as a half float. It is an even power of two.
float range_factor(uint largest_magnitude_bits) {
  return uintBitsToFloat(min(((267 - (largest_magnitude_bits >> 23)) | 1), 253) << 23);
}

// 1 / sqrt(factor), exactly. Two factors can exceed F32's range together, so a result is multiplied by both roots
// twice.
float range_root(float factor) { return uintBitsToFloat(0x5F400000u - (floatBitsToUint(factor) >> 1)); }
