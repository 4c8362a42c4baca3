#include "kernels/engine/pipelines.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"

namespace quern {

absl::StatusOr<std::unique_ptr<Pipelines>> Pipelines::Create(gpu::Device& device, const DeviceFacts& facts) {
  std::unique_ptr<Pipelines> pipelines(new Pipelines(device, facts));
  ABSL_RETURN_IF_ERROR(pipelines->MakePass(Shader::kInputs, 256, pipelines->narrow_inputs_));
  ABSL_RETURN_IF_ERROR(pipelines->MakePass(Shader::kInputs, 1024, pipelines->wide_inputs_));
  ABSL_RETURN_IF_ERROR(pipelines->MakePass(Shader::kOutputs, 128, pipelines->outputs_));
  ABSL_RETURN_IF_ERROR(pipelines->UploadTables());
  return pipelines;
}

absl::Status Pipelines::MakePass(Shader shader, uint32_t invocations, Pass& pass) {
  // On a CPU, idle invocations cost as much as busy ones.
  pass.invocations = std::min(invocations, facts_.software ? 64 : facts_.max_invocations);
  ABSL_ASSIGN_OR_RETURN(pass.pipeline,
                        device_.Compile(Spirv(shader), std::array{pass.invocations, facts_.subgroup_size}));
  return absl::OkStatus();
}

absl::Status Pipelines::UploadTables() {
  std::vector<uint32_t> words;
  for (const TypeInfo& info : AllTypes()) {
    table_offsets_[info.type] = 4 * words.size();
    std::ranges::copy(DecoderTable(info.type), std::back_inserter(words));
  }
  ABSL_ASSIGN_OR_RETURN(tables_, device_.Allocate(4 * words.size(), gpu::Placement::kDeviceMapped));
  std::memcpy(tables_->mapped(), words.data(), tables_->size());
  return absl::OkStatus();
}

absl::Status Pipelines::Compile(const Layout& layout, std::span<const Variant> variants) {
  std::unique_lock maps(mutex_);
  std::mutex& turn = compiling_[layout];
  maps.unlock();
  const std::scoped_lock compiling(turn);
  std::vector<Variant> missing(variants.begin(), variants.end());
  maps.lock();
  std::erase_if(missing, [&](const Variant& variant) { return products_.contains({layout, variant}); });
  maps.unlock();
  if (missing.empty()) return absl::OkStatus();

  std::atomic<size_t> next = 0;
  absl::Status status;
  const auto work = [&] {
    for (size_t i = next++; i < missing.size(); i = next++) {
      auto pipeline = device_.Compile(Spirv(missing[i].shader), missing[i].Constants(facts_, layout));
      const std::scoped_lock lock(mutex_);
      status.Update(pipeline.status());
      if (pipeline.ok()) products_.try_emplace({layout, missing[i]}, *std::move(pipeline));
    }
  };
  {
    std::vector<std::jthread> helpers(std::clamp<size_t>(std::thread::hardware_concurrency(), 1, missing.size()));
    for (std::jthread& helper : helpers) helper = std::jthread(work);
  }
  if (const absl::Status saved = device_.SavePipelineCache(); !saved.ok()) {
    LOG_FIRST_N(WARNING, 1) << "the next start will compile its pipelines again: " << saved.message();
  }
  return status;
}

const gpu::Pipeline& Pipelines::Product(const Layout& layout, const Variant& variant) const {
  const std::scoped_lock lock(mutex_);
  return *products_.at({layout, variant});
}

}  // namespace quern
