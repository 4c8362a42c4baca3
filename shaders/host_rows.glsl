// Rows of the callers' tensors. Each has its own address and type, so merging requests moves no data on the host.
#extension GL_EXT_shader_16bit_storage : require

const uint ELEMENT_F32 = 0, ELEMENT_F16 = 1, ELEMENT_BF16 = 2;

struct HostRow {
  uint64_t address;
  uint element;
};

layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer HostRows { HostRow at[]; };
layout(buffer_reference, buffer_reference_align = 2) buffer Shorts { uint16_t at[]; };

// Whether `count` elements from `first` on can move in wide words.
bool moves_whole(HostRow row, uint first, uint count, uint columns) {
  return uint(row.address) % 16 == 0 && first + count <= columns;
}
