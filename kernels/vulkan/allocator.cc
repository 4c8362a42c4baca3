// VulkanMemoryAllocator is a header, whose code is compiled here.
#define VMA_IMPLEMENTATION
#include <vma/vk_mem_alloc.h>
