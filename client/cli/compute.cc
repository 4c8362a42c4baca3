// The subcommands that turn .npy files into a .npy file.
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/npy.h"
#include "kernels/formats/gguf.h"

namespace quern::cli {
namespace {

// A small file of ids can ask for any size of result, and it is allocated before the server has seen them.
constexpr uint64_t kMaxResultValues = uint64_t{4} << 30;

client::Shape ToShape(const std::vector<uint64_t>& shape) { return {shape.begin(), shape.end()}; }

absl::Status Compute(client::Options options, const ComputeFlags& flags, decltype(client::Call::operation) operation) {
  ABSL_ASSIGN_OR_RETURN(const NpyArray<float> x, ReadNpy<float>(flags.input));
  client::Call call{.model = flags.model,
                    .operation = std::move(operation),
                    .x = {std::as_bytes(std::span(x.values)), ToShape(x.shape)},
                    .precision = flags.precision,
                    .reproducible = flags.reproducible};
  // Parts sent side by side are batched as they happen to arrive, and running a command twice should give the same
  // bits.
  options.threads = 1;
  client::Client client(std::move(options));

  ABSL_ASSIGN_OR_RETURN(const client::Shape shape, client.ResultShape(call));
  uint64_t count = 1;
  for (const uint64_t extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count) || count > kMaxResultValues) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("the result %s is over the limit of 16 GiB", ShapeText(shape)));
    }
  }
  const auto y = std::make_unique_for_overwrite<float[]>(count);
  call.y.bytes = std::as_writable_bytes(std::span(y.get(), count));
  ABSL_ASSIGN_OR_RETURN(const client::Reply reply, client.Run(call));
  return WriteNpy(flags.output, reply.shape, std::span(y.get(), count));
}

}  // namespace

absl::Status MulMat(const client::Options& options, const ComputeFlags& flags) {
  if (flags.ids.empty()) return Compute(options, flags, client::MulMat{flags.weight});
  ABSL_ASSIGN_OR_RETURN(const NpyArray<int32_t> ids, ReadNpy<int32_t>(flags.ids));
  return Compute(options, flags, client::MulMatId{flags.weight, {ids.values, ToShape(ids.shape)}});
}

absl::Status Ffn(const client::Options& options, const ComputeFlags& flags) {
  client::ExpertFfn ffn{.layer = flags.layer, .activation = flags.activation, .omit_biases = flags.omit_biases};
  if (flags.ids.empty()) return Compute(options, flags, std::move(ffn));
  ABSL_ASSIGN_OR_RETURN(const NpyArray<int32_t> ids, ReadNpy<int32_t>(flags.ids));
  ABSL_ASSIGN_OR_RETURN(const NpyArray<float> router_weights, ReadNpy<float>(flags.router_weights));
  // Only the count reaches the server, which could not tell [T, U] from [U, T].
  if (router_weights.shape != ids.shape) {
    return absl::InvalidArgumentError(absl::StrFormat("%s: the router weights are %s; expected the ids' shape, %s",
                                                      flags.router_weights, ShapeText(router_weights.shape),
                                                      ShapeText(ids.shape)));
  }
  ffn.ids = {ids.values, ToShape(ids.shape)};
  ffn.router_weights = router_weights.values;
  return Compute(options, flags, std::move(ffn));
}

}  // namespace quern::cli
