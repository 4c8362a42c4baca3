#include "kernels/plan/cost_model.h"

#include <algorithm>
#include <cmath>

namespace quern {
namespace {

// Fitted by least squares to 6,500 launches on an H100 (quern-kernel-bench --sweep), where they forecast within about
// 10% and choose within about 3% of the best. Rates are per multiprocessor, so other GPUs scale with their count.
constexpr double kClock = 1.755e9;
constexpr double kSchedulers = 4, kMostTeams = 64, kLaneRegisters = 2048;
constexpr double kMemoryBytesPerSecond = 3.15e12 / 132, kCacheBytesPerSecond = 25e12 / 132;
constexpr double kDispatchSeconds = 3e-6, kLoadSeconds = 0.62e-6;
constexpr double kPrepareSeconds = 3.3e-6, kPrepareBytesPerSecond = 3e12 / 132;
constexpr double kSplitSeconds = 1.8e-6, kJoinFragmentSeconds = 12e-9, kReduceFragmentSeconds = 0.12e-6;
constexpr double kMatrixCycles = 4.2, kMultiplyAddCycles = 1.3, kTeamCycles = 160, kStoreFragmentCycles = 190;
// One team cannot keep a scheduler busy. Each wave loses the time of this many, more where barriers stop all at once.
constexpr double kIdleTeams = 0.4, kIdleTeamsWithBarriers = 0.8;
constexpr double kSoftwareSlowness = 100;

// For one cell.
double DecodeCycles(const Layout& layout) {
  if (!layout.quantized()) return layout.code == CodeKind::kF16 ? 0 : 750;
  const bool looks_up = layout.code == CodeKind::kNibbleTable || layout.code == CodeKind::kSignedGrid;
  const bool awkward =
      layout.code == CodeKind::kTernaryGrid || (layout.code == CodeKind::kLinear && 16 % layout.unit_words != 0);
  return 95 + (looks_up ? 173 : 0) + (awkward ? 78 : 0) + (layout.offsets ? 26 * layout.groups : 0);
}

uint32_t Fragments(const Variant& variant) { return variant.row_tiles * CeilDiv(variant.tokens, 8); }

}  // namespace

void Strain::operator+=(const Strain& other) {
  busy += other.busy, cache += other.cache, prepared |= other.prepared;
  chain = std::max(chain, other.chain), join = std::max(join, other.join);
}

CostModel::CostModel(const DeviceFacts& facts, const WeightSpec& spec)
    : layout_(LayoutOf(spec.type)),
      row_tiles_(CeilDiv(spec.rows, kTileRows)),
      steps_(CeilDiv(spec.columns, kStepColumns)),
      multiprocessors_(facts.multiprocessors),
      slowness_(facts.software ? kSoftwareSlowness : 1),
      decode_cycles_(DecodeCycles(layout_)) {}

double CostModel::Workgroups(const Launch& launch, uint32_t runs) const {
  return static_cast<double>(CeilDiv(row_tiles_, launch.row_tiles())) * runs * launch.splits;
}

// Registers decide, and these formulas follow the counts that NVIDIA's compiler reports.
uint32_t CostModel::Resident(const Variant& variant) const {
  const uint32_t rows = variant.row_tiles, tiles = CeilDiv(variant.tokens, 8);
  uint32_t registers = rows * (2 * layout_.unit_words + 2) + (layout_.table_words > 256 ? 24 : 0);
  if (variant.shader == Shader::kVector) {
    registers += 28 + rows * (8 + 9 * variant.tokens);
  } else if (variant.shader == Shader::kTiled) {
    registers = 104 + variant.tokens;
  } else {
    registers += rows == 1 ? 26 + 8 * tiles : tiles == 1 ? 44 : 20 + 40 * tiles;
  }
  const double teams = std::min(kMostTeams, kLaneRegisters / RoundUp(std::min(registers, 255U), 8));
  return std::max(1U, static_cast<uint32_t>(teams) / variant.teams);
}

// For one team and step.
double CostModel::StepCycles(const Variant& variant) const {
  const double decode = variant.row_tiles * decode_cycles_, fragments = Fragments(variant);
  const double multiply_adds = variant.row_tiles * variant.tokens * 64 * kMultiplyAddCycles;
  switch (variant.shader) {
    case Shader::kVector:
      return decode + multiply_adds;
    case Shader::kTiled:
      return decode + multiply_adds + 670;
    case Shader::kCoopmat:
      return decode + fragments * 8 * kMatrixCycles;
    case Shader::kCoopmat2:
      return 20 * decode + fragments * 16 * kMatrixCycles;
    default:  // Through shared memory.
      return 3 * decode + fragments * 24 * kMatrixCycles;
  }
}

double CostModel::Fill(const Launch& launch, uint32_t runs) const {
  return Workgroups(launch, runs) / (multiprocessors_ * Resident(launch.variant));
}

Strain CostModel::Of(const Launch& launch, uint32_t runs, bool alone) const {
  const Variant& variant = launch.variant;
  const double workgroups = Workgroups(launch, runs), fragments = Fragments(variant);
  const auto whole = [&](double count) { return alone ? std::ceil(count) : count; };
  const double each = whole(workgroups / multiprocessors_), waves = whole(each / Resident(variant));
  const uint32_t steps = CeilDiv(steps_, launch.splits), turns = CeilDiv(steps, launch.teams_k);

  const double team_seconds = (turns * StepCycles(variant) + kTeamCycles + fragments * kStoreFragmentCycles) / kClock;
  const double idle_teams = waves * (variant.shared_x ? kIdleTeamsWithBarriers : kIdleTeams);
  const bool floats = variant.form() == Form::kFloats;
  const uint32_t x_readers = floats || !variant.teams_can_divide_k() ? 1 : launch.teams_m();
  const double step_bytes =
      launch.row_tiles() * layout_.tile_bytes() + x_readers * variant.tokens * kStepColumns * (floats ? 4 : 2);
  return {.busy = (each * variant.teams / kSchedulers + idle_teams) * team_seconds,
          .chain =
              std::ceil(waves) * (turns * kLoadSeconds + (launch.teams_k > 1 ? fragments * kReduceFragmentSeconds : 0)),
          .cache = workgroups * steps * step_bytes / (kCacheBytesPerSecond * multiprocessors_),
          .join = launch.splits > 1
                      ? kSplitSeconds + kJoinFragmentSeconds * launch.splits * fragments * launch.teams_m() * each
                      : 0,
          .prepared = !floats};
}

double CostModel::Seconds(const Strain& strain, uint32_t matrices, uint32_t routed) const {
  const double bytes = row_tiles_ * (1.0 * matrices * steps_ * layout_.tile_bytes() + 4.0 * routed * kTileRows);
  const double memory = bytes / (kMemoryBytesPerSecond * multiprocessors_);
  // The bounds overlap, but not perfectly; their Euclidean length fits better than their maximum.
  const double product = std::sqrt(strain.busy * strain.busy + strain.chain * strain.chain + memory * memory +
                                   strain.cache * strain.cache);
  const double prepare =
      kPrepareSeconds + 6.0 * routed * steps_ * kStepColumns / (kPrepareBytesPerSecond * multiprocessors_);
  return slowness_ * (kDispatchSeconds + product + strain.join + (strain.prepared ? prepare : 0));
}

double CostModel::RoughSeconds(double matrices, double routed, bool with_matrix_units) const {
  const double tiles = 1.0 * row_tiles_ * steps_ / multiprocessors_;
  // For a tile and a token: 370 and 33 TFLOP/s on an H100.
  const double token_seconds = with_matrix_units ? 1.46e-9 : 16.4e-9;
  const double memory = matrices * layout_.tile_bytes() / kMemoryBytesPerSecond;
  return slowness_ * (kDispatchSeconds + kPrepareSeconds + tiles * std::hypot(memory, routed * token_seconds));
}

}  // namespace quern
