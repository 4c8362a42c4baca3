#include <algorithm>

#include "kernels/plan/variant.h"

namespace quern {
namespace {

using enum Shader;
using Variants = std::vector<Variant>;

// Over 127 products on an H100, these came within 0.4% of a sweep of 36 to 48 tilings, in the geometric mean.
Variants RegisterTilings(const Layout& layout) {
  Variants variants = {{kCoopmat, 4, 1, 8},        {kCoopmat, 16, 1, 8},       {kCoopmat, 4, 2, 8},
                       {kCoopmat, 4, 1, 16},       {kCoopmat, 16, 1, 16},      {kCoopmat, 8, 2, 16},
                       {kCoopmat, 4, 2, 24},       {kCoopmat, 4, 2, 40},       {kCoopmat, 4, 2, 48},
                       {kCoopmat, 4, 2, 64},       {kCoopmat, 8, 2, 64},       {kCoopmat, 4, 2, 64, true},
                       {kCoopmat, 4, 2, 96, true}, {kCoopmat, 4, 2, 128, true}};
  // Wider codes would push these past 255 registers.
  variants.push_back({kCoopmat, 4, 2, 32, false, layout.unit_words <= 6});
  if (layout.unit_words <= 8) variants.push_back({kCoopmat, 4, 4, 64, true});
  if (layout.unit_words <= 4 || layout.unit_words == 16) variants.push_back({kCoopmat, 8, 2, 128, true});
  return variants;
}

// The first of each portable shader is a last resort, small enough for any device that has the kernel.
Variants Tilings(Shader shader, const Layout& layout) {
  switch (shader) {
    case kVector:
      return {{kVector, 2, 1, 4}, {kVector, 4, 1, 1}, {kVector, 8, 1, 1},
              {kVector, 4, 2, 2}, {kVector, 4, 2, 4}, {kVector, 4, 2, 8}};
    case kTiled:
      return {{kTiled, 2, 1, 16}, {kTiled, 4, 1, 64}, {kTiled, 4, 1, 128}};
    case kCoopmatStaged:
      return {{kCoopmatStaged, 2, 1, 16}, {kCoopmatStaged, 4, 1, 16}, {kCoopmatStaged, 2, 2, 32}};
    case kCoopmatInt8:
      return {{kCoopmatInt8, 1, 1, 16}, {kCoopmatInt8, 2, 1, 16}, {kCoopmatInt8, 2, 2, 32}};
    case kCoopmat2:
      return {{kCoopmat2, 4, 1, 32}, {kCoopmat2, 8, 1, 256}};
    default:
      return RegisterTilings(layout);
  }
}

// Left alone, the planner gets neither int8 nor coopmat2, which lost wherever they were timed, and on a CPU no
// matrices.
std::vector<Shader> ShadersFor(const DeviceFacts& facts, const Layout& layout, std::optional<Kernel> forced) {
  const Shader matrices = facts.known_ownership ? kCoopmat : kCoopmatStaged;
  if (!forced)
    return facts.half_matrices && !facts.software ? std::vector{kVector, kTiled, matrices}
                                                  : std::vector{kVector, kTiled};
  if (forced == Kernel::kVector) return {kVector};
  if (forced == Kernel::kTiled) return {kTiled};
  // Tiled stays, to serve the precision that matrices cannot give.
  if (forced == Kernel::kCoopmat2) return {kTiled, kCoopmat2};
  if (facts.int8_matrices && layout.quantized()) return {kTiled, matrices, kCoopmatInt8};
  return {kTiled, matrices};
}

}  // namespace

std::vector<Variant> Menu(const DeviceFacts& facts, const Layout& layout, std::optional<Kernel> forced) {
  Variants menu;
  for (const Shader shader : ShadersFor(facts, layout, forced)) {
    Variants tilings = Tilings(shader, layout);
    std::erase_if(tilings, [&](const Variant& variant) { return !variant.Fits(facts, layout); });
    // On a CPU, compiling more than one would take longer than it could ever save.
    if (facts.software && !tilings.empty()) tilings.resize(1);
    if (tilings.size() > 1 && shader != kCoopmat && shader != kCoopmat2) tilings.erase(tilings.begin());
    menu.insert(menu.end(), tilings.begin(), tilings.end());
  }
  return menu;
}

}  // namespace quern
