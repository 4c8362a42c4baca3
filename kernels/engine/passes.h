// The host's side of each shader: its job, its tables and its grid.
#pragma once

#include <vector>

#include "kernels/engine/pipelines.h"
#include "kernels/engine/recorder.h"
#include "kernels/engine/resident_weight.h"

namespace quern {

// F32 rows in device memory.
struct FloatRows {
  gpu::Address address = 0;
  uint32_t count = 0;
  uint32_t columns = 0;
  uint32_t stride = 0;  // In floats. Inputs are padded with zeros to whole units, results to whole tiles.

  static FloatRows ForInputs(uint32_t count, uint32_t columns) {
    return {0, count, columns, RoundUp(columns, kUnitColumns)};
  }
  static FloatRows ForResults(uint32_t count, uint32_t columns) {
    return {0, count, columns, RoundUp(columns, kTileRows)};
  }
  uint64_t bytes() const { return uint64_t{count} * stride * sizeof(float); }
};

// A product's inputs as floats, and in the one other form that its plan reads.
struct Inputs {
  FloatRows floats;
  gpu::Address derived = 0;
  gpu::Address ranges = 0;
};

// A row of a caller's tensor; see shaders/host_rows.glsl.
struct HostRow {
  gpu::Address address = 0;
  uint64_t element = 0;
};

// A result row's part in an output row; see shaders/outputs.comp.
struct Term {
  float weight = 1;
  float computed = 1;
};

// A grouping whose routes are where the GPU reads them.
struct Routes {
  const Grouping& grouping;
  gpu::Address table = 0;
};

class Passes {
 public:
  Passes(const DeviceFacts& facts, const Pipelines& pipelines, Recorder& recorder)
      : facts_(facts), pipelines_(pipelines), recorder_(recorder) {}

  // The most scratch memory that each input takes, in all its forms.
  static uint64_t InputBytes(uint32_t columns);

  // Three sources of inputs.
  absl::StatusOr<Inputs> FromHost(const std::vector<HostRow>& rows, uint32_t columns, Form form);
  absl::StatusOr<Inputs> FromFloats(Phase phase, const FloatRows& floats, Form form);
  absl::StatusOr<Inputs> FromGlu(const FloatRows& gate, const FloatRows& up, Activation activation, Form form);

  absl::StatusOr<FloatRows> NewResults(uint32_t count, uint32_t columns);

  // Leaves alone the rows of `results` that no route leads to.
  absl::Status Multiply(Phase phase, const ResidentWeight& weight, const Plan& plan, const Routes& routes,
                        const Inputs& inputs, const FloatRows& results, bool add_bias);

  // Each row of `rows` is the sum of its share of consecutive results. `terms` has one for each result, or none.
  absl::Status ToHost(const FloatRows& results, const std::vector<Term>& terms, const std::vector<HostRow>& rows);

 private:
  struct InputsJob;
  struct ProductJob;
  absl::StatusOr<Inputs> Prepare(Phase phase, InputsJob job, FloatRows floats, Form form);
  absl::Status Dispatch(Phase phase, const ResidentWeight& weight, const Band& band, const Launch& launch,
                        std::span<const Group> runs, ProductJob job);

  const DeviceFacts& facts_;
  const Pipelines& pipelines_;
  Recorder& recorder_;
};

}  // namespace quern
