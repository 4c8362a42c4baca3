#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <array>
#include <exception>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace quern {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;

// By RequestKind and by Transport.
constexpr std::array kCallNames = {"MulMat", "MulMatId", "ExpertFfn"};
constexpr std::array kTransportNames = {"unary", "stream", "shared_memory"};

// Their series exist from the start, so that a first failure shows as an increase.
constexpr std::array kUsualCodes = {absl::StatusCode::kOk,
                                    absl::StatusCode::kCancelled,
                                    absl::StatusCode::kInvalidArgument,
                                    absl::StatusCode::kDeadlineExceeded,
                                    absl::StatusCode::kNotFound,
                                    absl::StatusCode::kResourceExhausted,
                                    absl::StatusCode::kFailedPrecondition,
                                    absl::StatusCode::kUnavailable};

Histogram::BucketBoundaries Doubling(double first, size_t count) {
  Histogram::BucketBoundaries bounds = {first};
  while (bounds.size() < count) bounds.push_back(2 * bounds.back());
  return bounds;
}

// From 16 microseconds to 17 seconds.
Histogram::BucketBoundaries TimeBuckets() { return Doubling(16e-6, 21); }

struct Usage {
  uint64_t tokens = 0;
  uint64_t rows = 0;      // Slots that are not padding.
  uint64_t matrices = 0;  // Distinct ones.
};

Usage UsageOf(const Product& product) {
  Usage usage;
  std::vector<bool> used(product.operation.weight->spec().matrices);
  const auto use = [&](int32_t matrix, uint64_t rows) {
    usage.rows += rows;
    usage.matrices += used[matrix] ? 0 : 1;
    used[matrix] = true;
  };
  for (const Share& share : product.shares) {
    usage.tokens += share.routing.tokens;
    if (share.routing.ids.empty()) use(0, share.routing.tokens);
    for (const int32_t id : share.routing.ids) {
      if (id != Routing::kPadding) use(id, 1);
    }
  }
  return usage;
}

}  // namespace

struct Metrics::Series : prometheus::Collectable {
  Family<Counter>& Counters(const std::string& name, const std::string& help) {
    return prometheus::BuildCounter().Name("quern_" + name).Help(help).Register(registry);
  }
  Family<Gauge>& Levels(const std::string& name, const std::string& help) {
    return prometheus::BuildGauge().Name("quern_" + name).Help(help).Register(registry);
  }
  Family<Histogram>& Histograms(const std::string& name, const std::string& help) {
    return prometheus::BuildHistogram().Name("quern_" + name).Help(help).Register(registry);
  }
  // Takes a lock and allocates, so successful calls go through `succeeded` instead.
  Counter& Requests(std::string_view call, absl::StatusCode code) {
    return requests.Add({{"call", std::string(call)}, {"code", absl::StatusCodeToString(code)}});
  }

  std::vector<prometheus::MetricFamily> Collect() const override {
    const Gauges now = gauges();
    ready.Set(now.ready ? 1 : 0);
    models.Set(now.models);
    queued_requests.Set(now.queued_requests);
    queued_bytes.Set(now.queued_bytes);
    shm_bytes.Set(now.shm_bytes);
    resident_bytes.Set(now.memory.weight_bytes);
    free_bytes.Set(now.memory.free_bytes);
    return registry.Collect();
  }

  prometheus::Registry registry;

  Family<Counter>& requests = Counters("requests_total", "Finished requests, by call and gRPC status code.");
  std::array<Counter*, kCallNames.size()> succeeded{};
  std::array<Counter*, kTransportNames.size()> by_transport{};
  std::array<Histogram*, kCallNames.size()> total_time{};
  Histogram& queue_time =
      Histograms("queue_seconds", "From a request's arrival to its first submission.").Add({}, TimeBuckets());
  Histogram& gpu_time = Histograms("gpu_seconds", "GPU time of each submission.").Add({}, TimeBuckets());
  Histogram& batch_tokens = Histograms("batch_tokens", "Tokens in each product.").Add({}, Doubling(1, 15));
  Histogram& batch_requests = Histograms("batch_requests", "Requests in each product.").Add({}, Doubling(1, 11));
  Counter& dispatches = Counters("dispatches_total", "Compute dispatches.").Add({});
  Counter& operations = Counters("operations_total", "Multiplications and additions with weights.").Add({});
  Counter& weight_bytes = Counters("weight_read_bytes_total", "File bytes of the matrices in each product.").Add({});
  Counter& input_bytes = Counters("input_bytes_total", "Activations of successful requests.").Add({});
  Counter& output_bytes = Counters("output_bytes_total", "Results of successful requests.").Add({});

  Gauge& ready = Levels("ready", "1 while the server admits requests.").Add({});
  Gauge& models = Levels("models", "Loaded models.").Add({});
  Gauge& queued_requests = Levels("queued_requests", "Requests waiting for the GPU or on it.").Add({});
  Gauge& queued_bytes = Levels("queued_bytes", "Held by admitted requests and unsent results.").Add({});
  Gauge& shm_bytes = Levels("shared_memory_bytes", "Mapped by shared-memory sessions.").Add({});
  Gauge& resident_bytes = Levels("gpu_resident_bytes", "GPU memory held by weights.").Add({});
  Gauge& free_bytes = Levels("gpu_free_bytes", "The driver's estimate of free GPU memory.").Add({});

  std::function<Gauges()> gauges;
  std::unique_ptr<prometheus::Exposer> exposer;
};

Metrics::Metrics(const DeviceDescription& device) : series_(std::make_shared<Series>()) {
  Series& series = *series_;
  auto& times = series.Histograms("request_seconds", "From a successful request's arrival to its reply.");
  for (size_t i = 0; i < kCallNames.size(); ++i) {
    for (const absl::StatusCode code : kUsualCodes) series.Requests(kCallNames[i], code);
    series.succeeded[i] = &series.Requests(kCallNames[i], absl::StatusCode::kOk);
    series.total_time[i] = &times.Add({{"call", kCallNames[i]}}, TimeBuckets());
  }
  auto& transports = series.Counters("transport_requests_total", "Finished compute requests, by how they came.");
  for (size_t i = 0; i < kTransportNames.size(); ++i) {
    series.by_transport[i] = &transports.Add({{"transport", kTransportNames[i]}});
  }
  series.Levels("build_info", "Always 1.").Add({{"version", QUERN_VERSION}}).Set(1);
  series.Levels("device_info", "Always 1.")
      .Add({{"name", device.name},
            {"driver", device.driver},
            {"software", device.software ? "true" : "false"},
            {"kernels", absl::StrJoin(device.kernels, ",")}})
      .Set(1);
}

Metrics::~Metrics() { StopServing(); }

absl::StatusOr<int> Metrics::Serve(const std::string& address, std::function<Gauges()> gauges) {
  series_->gauges = std::move(gauges);
  try {
    series_->exposer = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrCat("cannot listen on --metrics-listen ", address,
                                               ": it is in use, or not an IP address and port here"));
  }
  series_->exposer->RegisterCollectable(series_);
  return series_->exposer->GetListeningPorts().front();
}

void Metrics::StopServing() { series_->exposer.reset(); }

void Metrics::CountCall(const CallRecord& call) {
  series_->by_transport[static_cast<size_t>(call.transport)]->Increment();
  if (call.queue_time != absl::InfiniteDuration()) series_->queue_time.Observe(absl::ToDoubleSeconds(call.queue_time));
  if (!call.kind) return CountOtherCall("Stream", call.code);
  const auto kind = static_cast<size_t>(*call.kind);
  if (call.code != absl::StatusCode::kOk) return CountOtherCall(kCallNames[kind], call.code);
  series_->succeeded[kind]->Increment();
  series_->total_time[kind]->Observe(absl::ToDoubleSeconds(call.total_time));
  series_->input_bytes.Increment(call.input_bytes);
  series_->output_bytes.Increment(call.output_bytes);
}

void Metrics::CountOtherCall(std::string_view method, absl::StatusCode code) {
  series_->Requests(method, code).Increment();
}

void Metrics::CountProducts(std::span<const Product> products) {
  for (const Product& product : products) {
    const Usage usage = UsageOf(product);
    series_->batch_tokens.Observe(usage.tokens);
    series_->batch_requests.Observe(product.shares.size());
    const Operation& operation = product.operation;
    for (const Weight* weight : {operation.weight.get(), operation.gate.get(), operation.down.get()}) {
      if (weight == nullptr) continue;
      const WeightSpec& spec = weight->spec();
      series_->operations.Increment(2.0 * usage.rows * spec.rows * spec.columns);
      series_->weight_bytes.Increment(usage.matrices * spec.rows * spec.RowBytes());
    }
  }
}

void Metrics::CountSubmission(const Submission& submission) {
  series_->gpu_time.Observe(absl::ToDoubleSeconds(submission.gpu_time()));
  series_->dispatches.Increment(submission.dispatches());
}

}  // namespace quern
