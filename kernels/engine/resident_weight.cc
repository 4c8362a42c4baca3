#include "kernels/engine/resident_weight.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/layout/pack.h"

namespace quern {
namespace {

constexpr uint64_t kPieceBytes = 1 << 20;

class Loader : public WeightLoader {
 public:
  Loader(std::shared_ptr<const ResidentWeight> weight, Uploader& uploader, Pipelines& pipelines)
      : weight_(std::move(weight)), uploader_(uploader), pipelines_(pipelines) {
    const WeightSpec& spec = weight_->spec();
    const uint64_t row_bytes = spec.RowBytes();
    const auto most_tiles = static_cast<uint32_t>(std::max<uint64_t>(1, kPieceBytes / Sections(spec, 1).total()));
    for (uint32_t matrix = 0; matrix < spec.matrices; ++matrix) {
      for (const Band& band : weight_->bands()) {
        for (uint32_t tile = 0; tile < band.row_tiles; tile += most_tiles) {
          const uint32_t tiles = std::min(most_tiles, band.row_tiles - tile);
          const uint32_t row = (band.first_row_tile + tile) * kTileRows;
          pieces_.push_back({(uint64_t{matrix} * spec.rows + row) * row_bytes,
                             std::min(tiles * kTileRows, spec.rows - row) * row_bytes});
          places_.push_back({&band, matrix, tile, tiles});
        }
      }
    }
    written_ = std::vector<std::atomic<bool>>(pieces_.size());
  }

  std::span<const WeightPiece> pieces() const override { return pieces_; }

  absl::Status Write(size_t piece, std::span<const std::byte> bytes) override {
    if (piece >= pieces_.size() || bytes.size() != pieces_[piece].bytes) {
      return absl::InvalidArgumentError(absl::StrFormat("the weight has no piece %d of %d bytes", piece, bytes.size()));
    }
    const WeightSpec& spec = weight_->spec();
    const auto& [band, matrix, first_tile, tiles] = places_[piece];
    const Sections whole(spec, band->row_tiles), before(spec, first_tile), mine(spec, tiles);
    const uint64_t start = band->OffsetOf(matrix);
    const std::array<Uploader::Region, 3> regions = {{
        {start + before.range_bytes, mine.range_bytes},
        {start + whole.range_bytes + before.tile_bytes, mine.tile_bytes},
        {start + whole.range_bytes + whole.tile_bytes + before.bias_bytes, mine.bias_bytes},
    }};
    ABSL_RETURN_IF_ERROR(uploader_.Upload(band->BufferOf(matrix), regions, [&](std::span<std::byte> sections) {
      return PackRows(spec, pieces_[piece].offset / spec.RowBytes(), bytes, sections);
    }));
    written_[piece] = true;
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<const Weight>> Finish() override {
    // Fresh GPU memory may hold what another model left.
    if (!std::ranges::all_of(written_, [](const std::atomic<bool>& done) { return done.load(); })) {
      return absl::FailedPreconditionError("the weight is incomplete: not all of its pieces were written");
    }
    ABSL_RETURN_IF_ERROR(pipelines_.Compile(weight_->layout(), weight_->planner().menu()));
    return weight_;
  }

 private:
  struct Place {
    const Band* band;
    uint32_t matrix, first_tile, tiles;
  };

  std::shared_ptr<const ResidentWeight> weight_;
  Uploader& uploader_;
  Pipelines& pipelines_;
  std::vector<WeightPiece> pieces_;
  std::vector<Place> places_;
  std::vector<std::atomic<bool>> written_;
};

}  // namespace

absl::Status ValidateWeightSpec(const WeightSpec& spec) {
  const auto refuse = [](std::string_view field, uint64_t got, std::string_view expected) {
    return absl::InvalidArgumentError(absl::StrFormat("%s is %d, expected %s", field, got, expected));
  };
  for (const auto& [field, value, most] : {std::tuple("the number of matrices", spec.matrices, kMaxMatrices),
                                           std::tuple("the number of rows (M)", spec.rows, kMaxRows),
                                           std::tuple("the number of columns (K)", spec.columns, kMaxColumns)}) {
    if (value == 0 || value > most) return refuse(field, value, absl::StrFormat("1 to %d", most));
  }
  const TypeInfo& info = Info(spec.type);
  if (spec.columns % info.block_elements != 0) {
    return refuse("the number of columns (K)", spec.columns,
                  absl::StrFormat("a multiple of %d, the block size of %s", info.block_elements, info.name));
  }
  if (!spec.scales.empty() && spec.scales.size() != spec.matrices) {
    return refuse("the number of scales", spec.scales.size(), absl::StrFormat("0 or %d", spec.matrices));
  }
  if (const uint64_t rows = uint64_t{spec.matrices} * spec.rows; !spec.bias.empty() && spec.bias.size() != rows) {
    return refuse("the length of the bias", spec.bias.size(), absl::StrFormat("0 or %d", rows));
  }
  return absl::OkStatus();
}

uint64_t ResidentBytes(const WeightSpec& spec) {
  return spec.matrices * Sections(spec, CeilDiv(spec.rows, kTileRows)).total();
}

ResidentWeight::ResidentWeight(WeightSpec spec, Planner planner, std::vector<Band> bands,
                               std::atomic<uint64_t>& total_bytes)
    : spec_(std::move(spec)),
      layout_(LayoutOf(spec_.type)),
      planner_(std::move(planner)),
      bands_(std::move(bands)),
      total_bytes_(total_bytes) {
  total_bytes_ += ResidentBytes(spec_);
}

ResidentWeight::~ResidentWeight() { total_bytes_ -= ResidentBytes(spec_); }

const Plan& ResidentWeight::PlanFor(const Demand& demand) const {
  if (!last_plan_ || last_plan_->first != demand) last_plan_.emplace(demand, planner_.Choose(demand));
  return last_plan_->second;
}

absl::StatusOr<std::vector<Band>> AllocateBands(gpu::Device& device, const DeviceFacts& facts, const WeightSpec& spec) {
  if (const uint64_t needed = ResidentBytes(spec), free = device.FreeBytes(); needed > free) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the weight needs %d bytes of GPU memory, and %d are free", needed, free));
  }
  const uint32_t row_tiles = CeilDiv(spec.rows, kTileRows);
  const auto most_tiles = static_cast<uint32_t>(
      std::clamp<uint64_t>(facts.max_buffer_bytes / Sections(spec, 1).total(), 1, facts.max_grid));
  const uint32_t band_tiles = CeilDiv(row_tiles, CeilDiv(row_tiles, most_tiles));

  std::vector<Band> bands;
  for (uint32_t first = 0; first < row_tiles; first += band_tiles) {
    Band& band =
        bands.emplace_back(Band{.first_row_tile = first, .row_tiles = std::min(band_tiles, row_tiles - first)});
    band.matrix_bytes = Sections(spec, band.row_tiles).total();
    band.matrices_per_buffer = std::clamp<uint64_t>(facts.max_buffer_bytes / band.matrix_bytes, 1, spec.matrices);
    for (uint32_t matrix = 0; matrix < spec.matrices; matrix += band.matrices_per_buffer) {
      const uint64_t bytes = std::min(band.matrices_per_buffer, spec.matrices - matrix) * band.matrix_bytes;
      ABSL_ASSIGN_OR_RETURN(band.buffers.emplace_back(), device.Allocate(bytes, gpu::Placement::kDevice));
    }
  }
  return bands;
}

std::unique_ptr<WeightLoader> MakeLoader(std::shared_ptr<const ResidentWeight> weight, Uploader& uploader,
                                         Pipelines& pipelines) {
  return std::make_unique<Loader>(std::move(weight), uploader, pipelines);
}

}  // namespace quern
