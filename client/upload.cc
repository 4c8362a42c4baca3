#include <algorithm>
#include <atomic>
#include <future>

#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"
#include "client/channel.h"
#include "client/client.h"
#include "client/messages.h"
#include "kernels/formats/gguf.h"
#include "kernels/formats/gguf_weights.h"
#include "proto/digest.h"
#include "proto/tuning.h"
#include "quern/v1/admin.grpc.pb.h"

namespace quern::client {
namespace {

constexpr uint64_t kChunkBytes = 2 << 20;
constexpr unsigned kMaxHashingThreads = 8;  // Enough to keep up with the page cache.

using UploadStream = grpc::ClientReaderWriter<v1::UploadModelRequest, v1::UploadModelResponse>;

// Hashes the chunks of every weight on several threads.
class Hasher {
 public:
  explicit Hasher(const ModelSource& model) : model_(model) {
    for (size_t index = 0; index < model.weights.size(); ++index) {
      const WeightSource& weight = model.weights[index];
      digests_.push_back(std::make_unique<WeightDigest>(weight.spec, weight.shape));
      const uint64_t bytes = weight.spec.FileBytes();
      const uint64_t step = std::max<uint64_t>(kChunkBytes / weight.spec.RowBytes(), 1) * weight.spec.RowBytes();
      for (uint64_t offset = 0; offset < bytes; offset += step) {
        chunks_.push_back({index, offset, std::min(step, bytes - offset)});
      }
      total_bytes_ += bytes;
    }
  }

  absl::Status Run(const UploadOptions& options) {
    std::vector<std::future<absl::Status>> helpers;
    const size_t threads = std::min<size_t>({UsableCores(), kMaxHashingThreads, chunks_.size()});
    for (size_t i = 1; i < threads; ++i) helpers.push_back(std::async(std::launch::async, [this] { return Work({}); }));
    absl::Status status = Work(options);
    for (std::future<absl::Status>& helper : helpers) status.Update(helper.get());
    return status;
  }

  uint64_t digest(size_t weight) const { return digests_[weight]->Finish(); }
  uint64_t total_bytes() const { return total_bytes_; }

 private:
  struct Chunk {
    size_t weight;
    uint64_t offset;
    uint64_t bytes;
  };

  absl::Status Work(const UploadOptions& options) {
    std::vector<std::byte> buffer;
    for (size_t index = next_++; index < chunks_.size(); index = next_++) {
      const Chunk& chunk = chunks_[index];
      buffer.resize(chunk.bytes);
      if (absl::Status status = model_.weights[chunk.weight].read(chunk.offset, buffer); !status.ok()) {
        next_ = chunks_.size();
        return status;
      }
      digests_[chunk.weight]->AddRows(chunk.offset, buffer);
      const uint64_t done = done_bytes_ += chunk.bytes;
      if (options.progress) options.progress({UploadProgress::Stage::kHashing, done, total_bytes_});
    }
    return absl::OkStatus();
  }

  const ModelSource& model_;
  std::vector<std::unique_ptr<WeightDigest>> digests_;
  std::vector<Chunk> chunks_;
  uint64_t total_bytes_ = 0;
  std::atomic<size_t> next_ = 0;
  std::atomic<uint64_t> done_bytes_ = 0;
};

absl::Status CheckShape(const WeightSource& weight) {
  ABSL_ASSIGN_OR_RETURN(const WeightSpec spec, SpecOfShape(weight.spec.type, weight.shape));
  if (spec.matrices == weight.spec.matrices && spec.rows == weight.spec.rows && spec.columns == weight.spec.columns) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat("its shape %s is not that of its spec", ShapeText(weight.shape)));
}

v1::UploadModelRequest Manifest(const ModelSource& model, const Hasher& hasher, bool replace) {
  v1::UploadModelRequest request;
  v1::UploadManifest& manifest = *request.mutable_manifest();
  manifest.set_name(model.name);
  manifest.set_architecture(model.architecture);
  manifest.set_replace(replace);
  for (size_t index = 0; index < model.weights.size(); ++index) {
    const WeightSource& weight = model.weights[index];
    v1::UploadWeight& entry = *manifest.add_weights();
    entry.set_name(weight.name);
    entry.set_type(Info(weight.spec.type).name);
    entry.mutable_shape()->Add(weight.shape.begin(), weight.shape.end());
    entry.set_digest(hasher.digest(index));
    entry.mutable_scales()->Add(weight.spec.scales.begin(), weight.spec.scales.end());
    entry.mutable_bias()->Add(weight.spec.bias.begin(), weight.spec.bias.end());
  }
  return request;
}

absl::StatusOr<absl::Cord> ReadChunk(const WeightSource& weight, uint64_t offset) {
  const uint64_t bytes = std::min(kChunkBytes, weight.spec.FileBytes() - offset);
  auto block = std::make_unique_for_overwrite<char[]>(bytes);
  ABSL_RETURN_IF_ERROR(weight.read(offset, std::as_writable_bytes(std::span(block.get(), bytes))));
  const std::string_view view(block.get(), bytes);
  return absl::MakeCordFromExternal(view, [block = std::move(block)] {});
}

// Fails only for this side's reasons. Where the server ends the stream, its status tells why.
absl::Status SendWeights(const ModelSource& model, const v1::UploadPlan& plan, const UploadOptions& options,
                         UploadStream& stream) {
  UploadProgress progress{UploadProgress::Stage::kSending};
  for (const uint32_t index : plan.needed()) {
    if (index >= model.weights.size()) return absl::InternalError("the server asked for a weight that was not offered");
    progress.total_bytes += model.weights[index].spec.FileBytes();
  }
  v1::UploadModelRequest request;
  for (const uint32_t index : plan.needed()) {
    const WeightSource& weight = model.weights[index];
    for (uint64_t offset = 0; offset < weight.spec.FileBytes(); offset += kChunkBytes) {
      ABSL_ASSIGN_OR_RETURN(const absl::Cord data, ReadChunk(weight, offset));
      request.mutable_chunk()->set_weight(index);
      request.mutable_chunk()->set_data(data);
      if (!stream.Write(request)) return absl::OkStatus();
      progress.done_bytes += data.size();
      if (options.progress) options.progress(progress);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelSource> OpenGguf(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(GgufModel opened, GgufModel::Open(path));
  const auto file = std::make_shared<const GgufModel>(std::move(opened));
  ABSL_ASSIGN_OR_RETURN(GgufWeights selected, SelectWeights(*file));
  ModelSource model{
      .name = file->name(), .architecture = file->architecture(), .skipped_tensors = selected.skipped_tensors};
  for (GgufWeight& weight : selected.weights) {
    model.weights.push_back({weight.tensor->name, Shape(weight.shape.begin(), weight.shape.end()),
                             std::move(weight.spec),
                             [file, tensor = weight.tensor](uint64_t offset, std::span<std::byte> bytes) {
                               return file->Read(*tensor, offset, bytes);
                             }});
  }
  return model;
}

WeightSource WeightInMemory(std::string name, Shape shape, WeightSpec spec, std::span<const std::byte> bytes) {
  const uint64_t expected = spec.FileBytes();
  auto read = [name, bytes, expected](uint64_t offset, std::span<std::byte> chunk) {
    if (bytes.size() != expected) {
      return absl::InvalidArgumentError(
          absl::StrFormat("weight %s has %d bytes; its type and shape take %d", Quoted(name), bytes.size(), expected));
    }
    std::ranges::copy(bytes.subspan(offset, chunk.size()), chunk.begin());
    return absl::OkStatus();
  };
  return {std::move(name), std::move(shape), std::move(spec), std::move(read)};
}

absl::StatusOr<ModelInfo> Client::Upload(const ModelSource& model, const UploadOptions& options) const {
  for (const WeightSource& weight : model.weights) {
    if (const absl::Status status = CheckShape(weight); !status.ok()) {
      return absl::InvalidArgumentError(absl::StrFormat("weight %s: %s", Quoted(weight.name), status.message()));
    }
  }
  Hasher hasher(model);
  ABSL_RETURN_IF_ERROR(hasher.Run(options));

  v1::AdminService::Stub stub(OpenChannel(options_.address));
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + options_.timeout + absl::Seconds(hasher.total_bytes() >> 20)));
  const std::unique_ptr<UploadStream> stream = stub.UploadModel(&context);
  v1::UploadModelResponse response;
  absl::Status sent;
  if (stream->Write(Manifest(model, hasher, options.replace)) && stream->Read(&response)) {
    sent = SendWeights(model, response.plan(), options, *stream);
    if (!sent.ok()) context.TryCancel();
    stream->WritesDone();
  }
  while (stream->Read(&response)) {
  }
  const grpc::Status status = stream->Finish();
  ABSL_RETURN_IF_ERROR(sent);
  ABSL_RETURN_IF_ERROR(FromGrpc(status, options_.address));
  if (!response.has_model()) return absl::InternalError("the server ended the upload without a model");
  return ReadModel(response.model());
}

}  // namespace quern::client
