// The compiled forms of the product kernels, and which of them a device gets.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/layout/layout.h"
#include "kernels/plan/device_facts.h"
#include "shaders/spirv.h"

namespace quern {

// What users choose between. Coopmat stands for three shaders.
enum class Kernel : uint8_t { kVector, kTiled, kCoopmat, kCoopmat2 };

std::string_view KernelName(Kernel kernel);
std::vector<Kernel> KernelsOf(const DeviceFacts& facts);

// The form in which a variant reads activations; see shaders/prepared.glsl.
enum class Form : uint8_t { kFloats, kHalfFragments, kHalfRows, kInt8 };

// With a layout, this makes one pipeline. A team is 32 invocations.
struct Variant {
  Shader shader = Shader::kVector;
  uint32_t teams = 4;
  uint32_t row_tiles = 1;  // For each team.
  uint32_t tokens = 8;
  bool shared_x = false;         // Coopmat's teams load their activations together.
  bool double_buffered = false;  // The next step's weights have registers of their own.

  auto operator<=>(const Variant&) const = default;

  Form form() const;
  bool teams_can_divide_k() const;
  uint32_t most_teams_k() const { return teams_can_divide_k() ? teams : 1; }
  uint32_t shared_fragments() const;
  bool Fits(const DeviceFacts& facts, const Layout& layout) const;
  std::vector<uint32_t> Constants(const DeviceFacts& facts, const Layout& layout) const;
  std::string Describe() const;
};

// Every variant that a plan for this layout may use, at any precision. Each costs a compile when a model loads.
std::vector<Variant> Menu(const DeviceFacts& facts, const Layout& layout, std::optional<Kernel> forced);

}  // namespace quern
