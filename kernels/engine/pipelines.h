// A device's pipelines and decoder tables, each made once and shared by all weights.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "kernels/plan/variant.h"
#include "kernels/vulkan/gpu.h"

namespace quern {

// A pipeline and the size of its workgroups.
struct Pass {
  std::unique_ptr<gpu::Pipeline> pipeline;
  uint32_t invocations = 0;
};

// Thread-safe.
class Pipelines {
 public:
  static absl::StatusOr<std::unique_ptr<Pipelines>> Create(gpu::Device& device, const DeviceFacts& facts);

  // Compiles those that are missing, on all cores.
  absl::Status Compile(const Layout& layout, std::span<const Variant> variants);

  // Only those that Compile has made: a request never waits for the compiler.
  const gpu::Pipeline& Product(const Layout& layout, const Variant& variant) const;

  // The wide form has the least latency for a few long inputs, the narrow one the most throughput.
  const Pass& inputs(bool wide) const { return wide ? wide_inputs_ : narrow_inputs_; }
  const Pass& outputs() const { return outputs_; }
  gpu::Address Table(WeightType type) const { return tables_->address() + table_offsets_.at(type); }

 private:
  Pipelines(gpu::Device& device, const DeviceFacts& facts) : device_(device), facts_(facts) {}
  absl::Status MakePass(Shader shader, uint32_t invocations, Pass& pass);
  absl::Status UploadTables();

  gpu::Device& device_;
  DeviceFacts facts_;
  Pass narrow_inputs_, wide_inputs_, outputs_;
  std::unique_ptr<gpu::Buffer> tables_;
  std::map<WeightType, uint64_t> table_offsets_;

  mutable std::mutex mutex_;  // Guards both maps, and is never held for long.
  std::map<Layout, std::mutex> compiling_;
  std::map<std::pair<Layout, Variant>, std::unique_ptr<gpu::Pipeline>> products_;
};

}  // namespace quern
