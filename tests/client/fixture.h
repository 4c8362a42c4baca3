// The real server, and the tensors of moe.gguf, as the client's tests use them.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "client/client.h"
#include "kernels/formats/gguf.h"
#include "kernels/formats/reference.h"
#include "tests/support/files.h"
#include "tests/support/server_process.h"
#include "tests/support/status.h"

namespace quern::client {

inline constexpr const char* kGate = "blk.0.ffn_gate_exps.weight";
inline constexpr const char* kUp = "blk.0.ffn_up_exps.weight";
inline constexpr const char* kDown = "blk.0.ffn_down_exps.weight";

// Whether this run stands for a large machine, where both ends poll.
bool OnPollingThreads();

// Holds moe.gguf under the name "moe". Tests that share it leave nothing else behind.
ServerProcess& SharedServer();

template <typename T = float>
struct Array {
  std::vector<T> values;
  Shape shape;

  Input AsInput() const { return {std::as_bytes(std::span(values)), shape}; }
  Ids AsIds() const { return {values, shape}; }
};

template <typename T = float>
Array<T> Golden(const std::string& name) {
  static const GgufModel file = Must(GgufModel::Open(TestData("moe.gguf")));
  const GgufTensor& tensor = *file.Find(name);
  Array<T> array{std::vector<T>(tensor.bytes / sizeof(T)), Shape(tensor.shape.begin(), tensor.shape.end())};
  CHECK_OK(file.Read(tensor, 0, std::as_writable_bytes(std::span(array.values))));
  return array;
}

inline Output Into(std::vector<float>& values) { return {std::as_writable_bytes(std::span(values))}; }

// The worst relative distance of any row from the golden one.
inline double Distance(const Array<>& expected, std::span<const float> result) {
  return FfnError(std::vector<double>(expected.values.begin(), expected.values.end()), result, expected.shape.back());
}

}  // namespace quern::client
