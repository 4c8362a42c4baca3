// ggml's Vulkan back end compiles for seconds for each type. So each type has a process: all first run their cells once
// side by side, holding a shared lock, and then time them in turn under the exclusive one.
#include <fcntl.h>
#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <map>
#include <thread>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "bench/ggml/backend.h"
#include "bench/kernels/peer.h"

namespace quern::bench {
namespace {

ggml_context_ptr NewContext() {
  return ggml_context_ptr(
      ggml_init({.mem_size = 2048 * ggml_tensor_overhead() + ggml_graph_overhead(), .no_alloc = true}));
}

// Copies of one weight on the device, all zeros if `bytes` is empty.
struct Weights {
  ggml_context_ptr context = NewContext();
  std::vector<ggml_tensor*> copies;
  ggml_backend_buffer_ptr memory;

  Weights(ggml_backend_t backend, const WeightSpec& spec, uint32_t count, std::span<const std::byte> bytes)
      : copies(count) {
    for (ggml_tensor*& copy : copies) {
      copy =
          ggml_new_tensor_3d(context.get(), static_cast<ggml_type>(spec.type), spec.columns, spec.rows, spec.matrices);
    }
    memory.reset(ggml_backend_alloc_ctx_tensors(context.get(), backend));
    CHECK(memory) << "ggml is out of device memory";
    ggml_backend_buffer_set_usage(memory.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    if (bytes.empty()) {
      ggml_backend_buffer_clear(memory.get(), 0);
      return;
    }
    ggml_backend_tensor_set(copies[0], bytes.data(), 0, bytes.size());
    for (ggml_tensor* copy : std::span(copies).subspan(1)) ggml_backend_tensor_copy(copies[0], copy);
  }
};

// A chain of products. Each has a tensor of its own over the one x, so that ggml converts it every time, and over the
// one y, so that ggml puts a barrier between them.
class Chain {
 public:
  Chain(ggml_backend_t backend, const Cell& cell, const Workload& workload, const Weights& weights, uint32_t operations)
      : backend_(backend), graph_(ggml_new_graph(context_.get())) {
    const WeightSpec& spec = cell.spec;
    const auto new_buffer = [&](size_t words) {
      return ggml_backend_buffer_ptr(ggml_backend_alloc_buffer(backend, 4 * words + 4096));
    };
    const size_t routed = size_t{cell.tokens} * cell.slots, ids_stride = (routed + 63) / 64 * 64;
    x_ = new_buffer(workload.x().size()), y_ = new_buffer(routed * spec.rows),
    ids_ = new_buffer(operations * ids_stride);
    const auto place = [](ggml_tensor* tensor, const ggml_backend_buffer_ptr& buffer, size_t word = 0) {
      ggml_backend_tensor_alloc(buffer.get(), tensor,
                                static_cast<char*>(ggml_backend_buffer_get_base(buffer.get())) + 4 * word);
      return tensor;
    };

    for (uint32_t i = 0; i < operations; ++i) {
      ggml_context* context = context_.get();
      ggml_tensor* weight = weights.copies[i % weights.copies.size()];
      ggml_tensor* x = place(cell.routed() ? ggml_new_tensor_3d(context, GGML_TYPE_F32, spec.columns, 1, cell.tokens)
                                           : ggml_new_tensor_2d(context, GGML_TYPE_F32, spec.columns, cell.tokens),
                             x_);
      if (i == 0) ggml_backend_tensor_set(x, workload.x().data(), 0, ggml_nbytes(x));
      if (cell.routed()) {
        ggml_tensor* ids =
            place(ggml_new_tensor_2d(context, GGML_TYPE_I32, cell.slots, cell.tokens), ids_, i * ids_stride);
        ggml_backend_tensor_set(ids, workload.Ids(i).data(), 0, ggml_nbytes(ids));
        last_ = place(ggml_mul_mat_id(context, weight, x, ids), y_);
      } else {
        last_ = place(ggml_mul_mat(context, weight, x), y_);
      }
      ggml_build_forward_expand(graph_, last_);
    }
  }

  bool supported() const { return ggml_backend_supports_op(backend_, last_); }
  void Run() { CHECK_EQ(ggml_backend_graph_compute(backend_, graph_), GGML_STATUS_SUCCESS); }

  std::vector<float> ResultsFrom(size_t first_float) const {
    std::vector<float> y(ggml_nelements(last_) - first_float);
    ggml_backend_tensor_get(last_, y.data(), 4 * first_float, 4 * y.size());
    return y;
  }

 private:
  ggml_backend_t backend_;
  ggml_context_ptr context_ = NewContext();
  ggml_cgraph* graph_;
  ggml_backend_buffer_ptr x_, y_, ids_;
  ggml_tensor* last_ = nullptr;
};

// Stands in a cell's place while ggml first runs it, and so stays there if ggml aborts.
constexpr Measurement kAborted{.error = -1};

// Lives in memory that all processes share, followed by the measurements.
struct Board {
  Clock::time_point last_busy;
};

void Work(const std::string& library, std::span<const Cell> cells, std::span<const size_t> mine, int lock, Board& board,
          Measurement* measurements) {
  const absl::StatusOr<ggml_backend_dev_t> device = LoadGgmlDevice(library);
  CHECK_OK(device.status());
  const ggml_backend_ptr backend(ggml_backend_dev_init(*device, nullptr));
  std::vector<std::vector<std::byte>> bytes(cells.size());
  const auto new_weight = [&](size_t i) { return i == 0 || !cells[mine[i]].SameWeight(cells[mine[i - 1]]); };

  for (const bool timed : {false, true}) {
    if (timed) flock(lock, LOCK_UN), flock(lock, LOCK_EX);
    std::optional<Weights> weights;
    for (size_t i = 0, first = 0; i < mine.size(); ++i) {
      const Cell& cell = cells[mine[i]];
      if (new_weight(i)) {
        first = i;
        if (!timed) bytes[i] = WeightBytes(cell.spec);
        weights.emplace(backend.get(), cell.spec, timed ? CopiesOf(cell.spec) : 1,
                        timed ? bytes[i] : std::span<const std::byte>());
      }
      const Workload workload(cell);
      Chain one(backend.get(), cell, workload, *weights, 1);
      if (!one.supported()) continue;
      measurements[mine[i]] = kAborted;
      one.Run();
      measurements[mine[i]] = {};
      if (!timed) continue;
      const uint32_t operations = workload.Operations(SecondsOf([&] { one.Run(); }));
      Chain chain(backend.get(), cell, workload, *weights, operations);
      const double seconds = MedianSeconds([&] { chain.Run(); }, board.last_busy) / operations;
      const std::vector<float> y =
          chain.ResultsFrom(size_t{workload.first_checked_token()} * cell.slots * cell.spec.rows);
      measurements[mine[i]] = {seconds, ProductError(workload.Expected(bytes[first], operations - 1), y)};
    }
  }
}

}  // namespace

absl::StatusOr<std::vector<std::vector<Measurement>>> MeasurePeers(std::span<const std::string> libraries,
                                                                   std::span<const Cell> cells) {
  const size_t shared_bytes = sizeof(Board) + libraries.size() * cells.size() * sizeof(Measurement);
  auto* board =
      static_cast<Board*>(mmap(nullptr, shared_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  if (board == MAP_FAILED) return absl::ErrnoToStatus(errno, "mmap");
  auto* measurements = reinterpret_cast<Measurement*>(board + 1);
  const std::string lock_file = absl::StrCat("/proc/self/fd/", memfd_create("turns", 0));

  std::map<WeightType, size_t> order_of_type;
  std::vector<std::vector<size_t>> shares(std::thread::hardware_concurrency());
  for (size_t i = 0; i < cells.size(); ++i) {
    // ggml has no product for Q8_1 weights, though some back ends claim it.
    if (cells[i].spec.type == WeightType::kQ8_1) continue;
    shares[order_of_type.try_emplace(cells[i].spec.type, order_of_type.size()).first->second % shares.size()].push_back(
        i);
  }
  std::erase(shares, std::vector<size_t>());

  std::fflush(nullptr);
  std::map<pid_t, std::pair<size_t, std::vector<size_t>>> workers;
  const auto start = [&](size_t library, const std::vector<size_t>& share) {
    const int lock = open(lock_file.c_str(), O_RDONLY);
    flock(lock, LOCK_SH);
    const pid_t worker = fork();
    if (worker == 0) {
      Work(libraries[library], cells, share, lock, *board, measurements + library * cells.size());
      _exit(0);
    }
    close(lock);
    workers[worker] = {library, share};
  };
  const int gate = open(lock_file.c_str(), O_RDONLY);
  flock(gate, LOCK_SH);
  for (size_t library = 0; library < libraries.size(); ++library) {
    for (const std::vector<size_t>& share : shares) start(library, share);
  }
  flock(gate, LOCK_UN);

  int status = 0;
  for (pid_t worker = 0; (worker = wait(&status)) > 0;) {
    if (status == 0) continue;
    auto [library, share] = workers.at(worker);
    const auto aborted = [&](size_t cell) {
      return measurements[library * cells.size() + cell].error == kAborted.error;
    };
    const auto cell = std::ranges::find_if(share, aborted);
    std::cerr << libraries[library] << " failed" << (cell == share.end() ? "" : " on " + cells[*cell].Name()) << '\n';
    if (std::erase_if(share, aborted) > 0) start(library, share);
  }

  std::vector<std::vector<Measurement>> results;
  for (size_t library = 0; library < libraries.size(); ++library, measurements += cells.size()) {
    results.emplace_back(measurements, measurements + cells.size());
  }
  return results;
}

}  // namespace quern::bench
