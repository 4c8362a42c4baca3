#include "kernels/formats/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>

#include "kernels/formats/element.h"
#include "kernels/formats/rounding.h"
#include "kernels/formats/unpack.h"

namespace quern {
namespace {

constexpr size_t kMinResults = 64;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Four running sums, so that the additions do not wait for each other.
template <typename T>
double Dot(std::span<const float> a, const T* b) {
  std::array<double, 4> sums{};
  size_t i = 0;
  for (; i + 4 <= a.size(); i += 4) {
    for (size_t j = 0; j < 4; ++j) sums[j] += double{a[i + j]} * b[i + j];
  }
  for (; i < a.size(); ++i) sums[0] += double{a[i]} * b[i];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

double Length(std::span<const float> values) { return std::sqrt(Dot(values, values.data())); }

// The slots, as token * U + slot, that use each matrix.
std::map<int32_t, std::vector<size_t>> SlotsByMatrix(const Routing& routing) {
  std::map<int32_t, std::vector<size_t>> slots;
  for (size_t token = 0; token < routing.tokens; ++token) {
    for (uint32_t slot = 0; slot < routing.slots; ++slot) {
      slots[routing.Matrix(token, slot)].push_back(token * routing.slots + slot);
    }
  }
  slots.erase(Routing::kPadding);
  return slots;
}

struct Row {
  std::vector<float> values;
  double scale = 1;
  double bias = 0;

  Row(const WeightView& weight, size_t matrix, size_t row) : values(weight.spec.columns) {
    const WeightSpec& spec = weight.spec;
    const size_t index = matrix * spec.rows + row;
    DecodeBlocks(spec.type, weight.bytes.subspan(index * spec.RowBytes(), spec.RowBytes()), values);
    if (!spec.scales.empty()) scale = spec.scales[matrix];
    if (!spec.bias.empty()) bias = spec.bias[index];
  }

  template <typename T>
  double Affine(const T* input) const {
    return scale * Dot(values, input) + bias;
  }
};

double Glu(Activation activation, double gate, double up) {
  const auto sigmoid = [](double z) { return 1 / (1 + std::exp(-z)); };
  switch (activation) {
    case Activation::kSwiglu:
      return gate * sigmoid(gate) * up;
    case Activation::kGeglu:
      return gate / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate))) * up;
    case Activation::kGegluErf:
      return gate / 2 * std::erfc(-gate / std::numbers::sqrt2) * up;
    case Activation::kGegluQuick:
      return gate * sigmoid(1.702 * gate) * up;
    case Activation::kReglu:
      return std::max(gate, 0.0) * up;
    case Activation::kSwigluOai:
      return std::min(gate, 7.0) * sigmoid(1.702 * std::min(gate, 7.0)) * (std::clamp(up, -7.0, 7.0) + 1);
  }
  return NAN;
}

// The worst root mean square of any line, each having `length` results, pooling neighbours up to kMinResults.
double WorstLine(std::span<const double> squares, size_t length) {
  const size_t pooled = std::min(CeilDiv(kMinResults, length), squares.size());
  double worst = 0;
  for (size_t line = 0; line < squares.size(); line += pooled) {
    double sum = 0;
    for (const double square : squares.subspan(std::min(line, squares.size() - pooled), pooled)) sum += square;
    worst = std::max(worst, std::sqrt(sum / static_cast<double>(pooled * length)));
  }
  return worst;
}

}  // namespace

void DecodeBlocks(WeightType type, std::span<const std::byte> blocks, std::span<float> values) {
  const TypeInfo& info = Info(type);
  if (!info.quantized()) {
    std::ranges::copy(ToFloats(ElementTypeOf(type), blocks), values.begin());
    return;
  }
  const auto [rule, unpack] = FormatOf(type);
  Block block{};
  auto value = values.begin();
  for (size_t at = 0; at < blocks.size(); at += info.block_bytes) {
    unpack(reinterpret_cast<const uint8_t*>(&blocks[at]), block);
    for (uint32_t group = 0; group < info.block_elements / rule.group; ++group) {
      // Adding -0 changes nothing, not even the sign of a zero.
      const float scale = block.Scale(rule, group), offset = rule.has_offset ? block.Offset(rule, group) : -0.0F;
      for (uint32_t i = 0; i < rule.group; ++i)
        *value++ = scale * static_cast<float>(block.codes[group * rule.group + i]) + offset;
    }
  }
}

ExpectedProduct ReferenceProduct(const WeightView& weight, const Routing& routing, std::span<const float> input,
                                 uint32_t max_rows) {
  const size_t rows = weight.spec.rows, columns = weight.spec.columns, count = std::min<size_t>(rows, max_rows);
  ExpectedProduct expected{.weight_rows = weight.spec.rows};
  for (size_t i = 0; i < count; ++i) expected.sampled.push_back(i * (rows - 1) / std::max<size_t>(count - 1, 1));
  expected.values.resize(size_t{routing.tokens} * routing.slots * count);
  expected.units.resize(expected.values.size());

  std::vector<double> lengths(input.size() / columns);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = Length(input.subspan(i * columns, columns));

  for (const auto& [matrix, slots] : SlotsByMatrix(routing)) {
    for (size_t i = 0; i < count; ++i) {
      const Row row(weight, matrix, expected.sampled[i]);
      const double typical = std::abs(row.scale) * Length(row.values) / std::sqrt(columns);
      for (const size_t slot : slots) {
        const size_t source = routing.Input(slot / routing.slots, slot % routing.slots);
        expected.values[slot * count + i] = row.scale * Dot(row.values, &input[source * columns]);
        expected.units[slot * count + i] = typical * lengths[source];
      }
    }
  }
  return expected;
}

double ProductError(const ExpectedProduct& expected, std::span<const float> result) {
  if (expected.values.empty()) return result.empty() ? 0 : kInfinity;
  const size_t rows = expected.sampled.size(), tokens = expected.values.size() / rows;
  if (result.size() != tokens * expected.weight_rows) return kInfinity;
  std::vector<double> by_token(tokens), by_row(rows);
  for (size_t token = 0; token < tokens; ++token) {
    for (size_t row = 0; row < rows; ++row) {
      const double wanted = expected.values[token * rows + row];
      const double got = result[token * expected.weight_rows + expected.sampled[row]];
      if (std::isfinite(got) != std::isfinite(wanted)) return kInfinity;
      if (got == wanted || !std::isfinite(wanted)) continue;
      const double error = (got - wanted) / expected.units[token * rows + row];
      by_token[token] += error * error;
      by_row[row] += error * error;
    }
  }
  return std::max(WorstLine(by_token, rows), WorstLine(by_row, tokens));
}

std::vector<double> ReferenceFfn(const FfnView& ffn, const Routing& routing, std::span<const float> input) {
  const size_t width = ffn.up.spec.columns, hidden_width = ffn.down.spec.columns, result_width = ffn.down.spec.rows;
  std::vector<double> result(routing.tokens * result_width);
  for (const auto& [matrix, slots] : SlotsByMatrix(routing)) {
    std::vector<double> hidden(slots.size() * hidden_width);
    for (size_t f = 0; f < hidden_width; ++f) {
      const Row gate(ffn.gate ? *ffn.gate : ffn.up, matrix, f), up(ffn.up, matrix, ffn.gate ? f : hidden_width + f);
      for (size_t i = 0; i < slots.size(); ++i) {
        const float* x = &input[slots[i] / routing.slots * width];
        hidden[i * hidden_width + f] = Glu(ffn.activation, gate.Affine(x), up.Affine(x));
      }
    }
    for (size_t d = 0; d < result_width; ++d) {
      const Row down(ffn.down, matrix, d);
      for (size_t i = 0; i < slots.size(); ++i) {
        const size_t token = slots[i] / routing.slots;
        result[token * result_width + d] +=
            routing.RouterWeight(token, slots[i] % routing.slots) * down.Affine(&hidden[i * hidden_width]);
      }
    }
  }
  return result;
}

double FfnError(std::span<const double> expected, std::span<const float> result, uint32_t width) {
  if (expected.size() != result.size()) return kInfinity;
  double worst = 0;
  for (size_t first = 0; first < expected.size(); first += width) {
    double distance = 0, length = 0;
    for (size_t i = first; i < first + width; ++i) {
      distance += (result[i] - expected[i]) * (result[i] - expected[i]);
      length += expected[i] * expected[i];
    }
    if (!std::isfinite(distance)) return kInfinity;
    if (distance > 0) worst = std::max(worst, std::sqrt(distance / length));
  }
  return worst;
}

}  // namespace quern
