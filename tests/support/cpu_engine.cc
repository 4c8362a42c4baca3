#include "tests/support/cpu_engine.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "kernels/formats/reference.h"

namespace quern {
namespace {

class CpuWeight final : public Weight {
 public:
  CpuWeight(WeightSpec spec, std::atomic<uint64_t>& total)
      : bytes(spec.FileBytes()), spec_(std::move(spec)), total_(total) {
    total_ += bytes.size();
  }
  ~CpuWeight() override { total_ -= bytes.size(); }
  const WeightSpec& spec() const override { return spec_; }

  std::vector<std::byte> bytes;

 private:
  WeightSpec spec_;
  std::atomic<uint64_t>& total_;
};

class CpuLoader final : public WeightLoader {
 public:
  // Pieces are small, so that small weights have several.
  explicit CpuLoader(std::shared_ptr<CpuWeight> weight) : weight_(std::move(weight)) {
    const uint64_t step = 32 * weight_->spec().RowBytes();
    const uint64_t size = weight_->bytes.size();
    for (uint64_t offset = 0; offset < size; offset += step) pieces_.push_back({offset, std::min(step, size - offset)});
  }

  std::span<const WeightPiece> pieces() const override { return pieces_; }

  absl::Status Write(size_t piece, std::span<const std::byte> bytes) override {
    CHECK_EQ(bytes.size(), pieces_.at(piece).bytes);
    std::ranges::copy(bytes, &weight_->bytes[pieces_[piece].offset]);
    ++written_;
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<const Weight>> Finish() override {
    CHECK_EQ(written_, pieces_.size());
    return std::move(weight_);
  }

 private:
  std::shared_ptr<CpuWeight> weight_;
  std::vector<WeightPiece> pieces_;
  std::atomic<size_t> written_ = 0;
};

class CpuBuffer final : public HostBuffer {
 public:
  explicit CpuBuffer(uint64_t bytes) : owned_(bytes, std::byte{0xFF}), bytes_(owned_) {}
  explicit CpuBuffer(std::span<std::byte> mapping) : bytes_(mapping) {}
  std::span<std::byte> bytes() const override { return bytes_; }

 private:
  std::vector<std::byte> owned_;
  std::span<std::byte> bytes_;
};

std::span<std::byte> BytesOf(const HostTensor& tensor, uint64_t elements) {
  const uint64_t bytes = elements * ElementBytes(tensor.type);
  CHECK_LE(tensor.offset + bytes, tensor.buffer->bytes().size());
  return tensor.buffer->bytes().subspan(tensor.offset, bytes);
}

void Compute(const Operation& operation, const Share& share) {
  const auto view = [&](const std::shared_ptr<const Weight>& weight) {
    WeightView result{weight->spec(), static_cast<const CpuWeight&>(*weight).bytes};
    if (!operation.add_biases) result.spec.bias.clear();
    return result;
  };
  const Routing& routing = share.routing;
  const uint64_t inputs = uint64_t{routing.tokens} * routing.inputs_per_token * operation.weight->spec().columns;
  const std::vector<float> input = ToFloats(share.input.type, BytesOf(share.input, inputs));
  const std::vector<double> result =
      operation.down == nullptr ? ReferenceProduct(view(operation.weight), routing, input).values
                                : ReferenceFfn({operation.gate ? std::optional(view(operation.gate)) : std::nullopt,
                                                view(operation.weight), view(operation.down), operation.activation},
                                               routing, input);
  std::ranges::copy(FromFloats(share.output.type, std::vector<float>(result.begin(), result.end())),
                    BytesOf(share.output, result.size()).begin());
}

absl::Status Lost() { return absl::UnavailableError("VK_ERROR_DEVICE_LOST"); }

}  // namespace

class CpuEngine::CpuSubmission final : public Submission {
 public:
  CpuSubmission(CpuEngine& engine, std::span<const Product> products)
      : engine_(engine), products_(products.begin(), products.end()) {
    CHECK_LE(++engine_.open_submissions_, kMaxSubmissions);
  }
  ~CpuSubmission() override { --engine_.open_submissions_; }

  absl::StatusOr<bool> Wait(absl::Duration timeout) override {
    {
      const auto running = [this] { return !engine_.held_ || engine_.lost_; };
      const absl::MutexLock lock(engine_.mutex_);
      if (!engine_.mutex_.AwaitWithTimeout(absl::Condition(&running), timeout)) return false;
      if (engine_.lost_) return Lost();
    }
    for (const Product& product : std::exchange(products_, {})) {
      for (const Share& share : product.shares) Compute(product.operation, share);
    }
    return true;
  }

  absl::Duration gpu_time() const override { return absl::Microseconds(1); }
  uint32_t dispatches() const override { return 1; }

 private:
  CpuEngine& engine_;
  std::vector<Product> products_;
};

void CpuEngine::Hold() {
  const absl::MutexLock lock(mutex_);
  held_ = true;
}

void CpuEngine::Release() {
  const absl::MutexLock lock(mutex_);
  held_ = false;
}

void CpuEngine::LoseDevice() {
  const absl::MutexLock lock(mutex_);
  lost_ = true;
}

std::vector<CpuEngine::Shape> CpuEngine::submissions() const {
  const absl::MutexLock lock(mutex_);
  return submissions_;
}

absl::StatusOr<std::unique_ptr<WeightLoader>> CpuEngine::BeginWeight(WeightSpec spec) {
  if (spec.FileBytes() > memory().free_bytes) return absl::ResourceExhaustedError("out of GPU memory");
  return std::make_unique<CpuLoader>(std::make_shared<CpuWeight>(std::move(spec), weight_bytes_));
}

absl::StatusOr<std::unique_ptr<HostBuffer>> CpuEngine::Allocate(uint64_t bytes, HostUse /*use*/) {
  return std::make_unique<CpuBuffer>(bytes + 64);
}

absl::StatusOr<std::unique_ptr<HostBuffer>> CpuEngine::Import(std::span<std::byte> mapping) {
  CHECK_EQ((reinterpret_cast<uintptr_t>(mapping.data()) | mapping.size()) % (64 << 10), 0U);
  if (!can_import) return absl::UnimplementedError("no imports");
  return std::make_unique<CpuBuffer>(mapping);
}

absl::Duration CpuEngine::Estimate(const Operation& /*operation*/, uint64_t tokens, uint32_t slots) const {
  return absl::Microseconds(fixed_micros + static_cast<int64_t>(tokens * slots));
}

absl::StatusOr<std::unique_ptr<Submission>> CpuEngine::Submit(std::span<const Product> products) {
  Shape shape;
  size_t shares = 0;
  for (const Product& product : products) {
    shape.emplace_back();
    for (const Share& share : product.shares) shape.back().push_back(share.routing.tokens);
    shares += product.shares.size();
  }
  const absl::MutexLock lock(mutex_);
  if (lost_) return Lost();
  if (shares > max_shares) return absl::ResourceExhaustedError("out of scratch memory");
  submissions_.push_back(std::move(shape));
  return std::make_unique<CpuSubmission>(*this, products);
}

}  // namespace quern
