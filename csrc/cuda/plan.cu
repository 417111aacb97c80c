#include <cstring>
#include <map>
#include <optional>

#include "cuda/plan.cuh"
#include "cuda/product.cuh"

namespace cwt::cuda {
namespace {

constexpr int kBandWords = sizeof(BandPlan) / sizeof(int64_t);

// A long table travels as kernel arguments too. Unlike a copy from host memory, that never waits
// for the stream, and a CUDA graph keeps the values.
struct Parcel {
  static constexpr int kCapacity = 480;
  int64_t* target;
  int64_t count;
  int64_t words[kCapacity];
};

__global__ void __launch_bounds__(kMaxThreads)
    upload_kernel(const __grid_constant__ Parcel parcel) {
  for (int word = threadIdx.x; word < parcel.count; word += kMaxThreads) {
    parcel.target[word] = parcel.words[word];
  }
}

void upload(const std::vector<int64_t>& words, int64_t* target, const Stream& stream) {
  Parcel parcel = {};
  for (size_t sent = 0; sent < words.size(); sent += Parcel::kCapacity) {
    parcel.target = target + sent;
    parcel.count = smaller(words.size() - sent, Parcel::kCapacity);
    std::copy_n(words.data() + sent, parcel.count, parcel.words);
    stream.launch(upload_kernel, {}, parcel);
  }
}

// The widest block that holds the band, since it has the fewest others to wait for.
std::optional<Block> choose_block(int units, Dtype dtype, const Device& device) {
  for (const Block block : {Block::kLone, Block::kWide, Block::kNarrow}) {
    if (units > (in_cluster(block) ? kMaxMmaUnits : max_units(block))) continue;
    const MmaTiling forward(units, dtype, Pass::kForward, block);
    const MmaTiling backward(units, dtype, Pass::kBackward, block);
    const bool launches =
        !in_cluster(block) || (forward.blocks > 1 && forward.blocks <= device.largest_cluster);
    if (launches && std::max(forward.shared_bytes, backward.shared_bytes) <= device.shared_bytes) {
      return block;
    }
  }
  return {};
}

// Sets the band's method, and its tiling for `pass`.
void choose_method(BandPlan& band, const LayerConfig& config, Dtype dtype, Pass pass,
                   int64_t sequences, const Options& options, const Device& device) {
  band.method = Method::kParallel;
  if (!keeps_state(band.period, config.hold)) return;

  const bool rounds = element_bytes(dtype) == 2 || (dtype == Dtype::kFloat32 && options.tf32);
  if (options.mma && rounds && is_gated(config.cell) && device.architecture >= 80) {
    if (const auto block = choose_block(band.units, dtype, device)) {
      band.method = Method::kMmaLoop;
      band.mma = MmaTiling(band.units, dtype, pass, *block);
      return;
    }
  }

  band.method = band.units <= kMaxBlockUnits ? Method::kPlainLoop : Method::kStepwise;
  if (band.method == Method::kPlainLoop) {
    band.tiling =
        Tiling(config, band.units, pass, std::max(element_bytes(dtype), 4), sequences, device);
  }
}

// The numbers saved for each firing of a unit: its gates, h, and a gated unit's previous c.
int64_t record_width(const LayerConfig& config) {
  return sums_per_unit(config.cell) + (is_gated(config.cell) ? 2 : 1);
}

template <class T>
T* checked_buffer(const char* name, const View& buffer, int64_t count, int device) {
  const Dtype dtype = sizeof(T) == sizeof(float) ? Dtype::kFloat32 : Dtype::kFloat64;
  buffer.expect_contiguous(name, dtype, device, {std::max(count, buffer.shape[0])});
  require(reinterpret_cast<uintptr_t>(buffer.data) % alignof(Quad<T>) == 0, name,
          " must be aligned to 16 bytes");
  return buffer.as<T>();
}

}  // namespace

Device::Device(int index) : index(index) {
  const auto read = [&](int* value, cudaDeviceAttr attribute) {
    check(cudaDeviceGetAttribute(value, attribute, index), "read the device's limits");
  };
  read(&processors, cudaDevAttrMultiProcessorCount);
  read(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  cudaFuncAttributes attributes;
  check(cudaSetDevice(index), "select the device");
  check(cudaFuncGetAttributes(&attributes, upload_kernel), "load the kernels");
  architecture = attributes.ptxVersion;

  int has_clusters = 0;
  read(&has_clusters, cudaDevAttrClusterLaunch);
  if (!has_clusters || architecture < 90) return;
  // With all of the shared memory, each block has a multiprocessor to itself.
  const Launch shape{dim3(kMaxClusterBlocks), kMaxThreads, static_cast<size_t>(shared_bytes),
                     kMaxClusterBlocks};
  const LaunchConfig config(upload_kernel, shape, *this, nullptr);
  int resident = 0;
  const bool allowed =
      cudaOccupancyMaxActiveClusters(&resident, upload_kernel, &config) == cudaSuccess;
  largest_cluster = allowed && resident > 0 ? kMaxClusterBlocks : kPortableClusterBlocks;
}

std::vector<std::pair<int64_t, int64_t>> record_widths(const LayerConfig& config) {
  std::vector<std::pair<int64_t, int64_t>> widths{{kMaxTime, config.hidden_size}};  // h0, once
  for (const Band& band : config.bands) {
    widths.emplace_back(band.period, record_width(config) * band.size);
  }
  return widths;
}

std::vector<std::string> describe_methods(const LayerConfig& config, Dtype dtype,
                                          const Options& options, const Device& device) {
  static constexpr const char* kNames[] = {"parallel", "plain", "mma", "stepwise"};
  std::vector<std::string> names;
  for (const Band& band : config.bands) {
    BandPlan plan = {};
    plan.period = band.period;
    plan.units = static_cast<int>(band.size);
    bool on_chip = true;
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      choose_method(plan, config, dtype, pass, INT64_MAX, options, device);
      on_chip = on_chip && plan.tiling.on_chip();
    }
    names.push_back(on_chip ? kNames[static_cast<int>(plan.method)] : "streamed");
  }
  return names;
}

template <class T>
T* allocate_scratch(int64_t count, const Context& context) {
  return checked_buffer<T>("the scratch", context.library.allocate_scratch(count), count,
                           context.stream.device.index);
}

template <class T>
Plan<T>::Plan(const Problem& problem, Pass pass, const Window& window, bool save,
              NeedsInputGrad needs, const Context& context)
    : pass(pass), context(context), problem_(problem), window_(window) {
  require(std::max(problem.steps, problem.total_rows + problem.batch) < INT32_MAX,
          "on a GPU, a call must have fewer than 2^31 rows in all");
  const LayerConfig& config = problem.config;
  layout.steps = problem.steps;
  layout.batch = problem.batch;
  layout.clock = problem.clock;
  layout.inputs = static_cast<int>(problem.input_size);
  layout.hidden = static_cast<int>(config.hidden_size);
  layout.gates = sums_per_unit(config.cell);
  layout.directions = static_cast<int>(problem.directions);
  layout.cell = config.cell;
  layout.dtype = problem.input.dtype;
  layout.packed = problem.packed();
  layout.save = save;

  table_.resize(config.bands.size() * problem.directions * kBandWords);
  if (problem.packed()) tabulate_packed_rows();
  for (auto band = config.bands.rbegin(); band != config.bands.rend(); ++band) add_band(*band);
  place_in_reserve();
  for (BandPlan& band : bands) place_in_scratch(band, needs);

  static_assert(sizeof(UnitSegment) == sizeof(int64_t));
  layout.segments = static_cast<int64_t>(table_.size());
  table_.resize(table_.size() + segments_.size());
  std::memcpy(table_.data() + layout.segments, segments_.data(),
              segments_.size() * sizeof(UnitSegment));
  std::memcpy(table_.data(), bands.data(), bands.size() * sizeof(BandPlan));
  table_start_ = take(table_.size() * (sizeof(int64_t) / sizeof(T)));
  if (!save) reserve_start_ = take(reserve_used);
}

template <class T>
void Plan<T>::bind(T* scratch, const View& reserve) {
  const Stream& stream = context.stream;
  layout.scratch = scratch;
  layout.reserve =
      layout.save ? checked_buffer<T>("the reserve", reserve, reserve_used, stream.device.index)
                  : scratch + reserve_start_;
  if (table_.size() <= Layout<T>::kInlineWords) {
    std::copy(table_.begin(), table_.end(), layout.words);
    return;
  }
  int64_t* target = reinterpret_cast<int64_t*>(scratch + table_start_);
  layout.uploaded = target;
  upload(table_, target, stream);
}

template <class T>
void Plan<T>::tabulate_packed_rows() {
  layout.lengths = static_cast<int64_t>(table_.size());
  table_.resize(layout.lengths + problem_.batch);
  int64_t first_row = 0;
  for (int64_t position = 0; position < problem_.steps; ++position) {
    const int64_t going_on = position + 1 < problem_.steps ? problem_.rows(position + 1) : 0;
    const auto lengths = table_.begin() + layout.lengths;
    std::fill(lengths + going_on, lengths + problem_.rows(position), position + 1);
    table_.push_back(first_row);
    first_row += problem_.rows(position);
  }
}

template <class T>
void Plan<T>::add_band(const Band& band) {
  BandPlan plan = {};
  plan.period = band.period;
  plan.units = static_cast<int>(band.size);
  plan.first_segment = static_cast<int>(segments_.size());
  plan.segments = static_cast<int>(band.segments.size());
  for (const Segment& segment : band.segments) {
    segments_.push_back({static_cast<int>(segment.offset), static_cast<int>(segment.unit)});
  }
  choose_method(plan, problem_.config, layout.dtype, pass, problem_.batch * problem_.directions,
                context.options, context.stream.device);
  place_columns(plan);

  const auto is_read = [&](const BandPlan& other) {
    return can_fire_consecutively(band.period, other.period);
  };
  if (stages.empty() || plan.recurrent() ||
      std::any_of(bands.begin() + stages.back().begin, bands.end(), is_read)) {
    stages.push_back({layout.band_count, layout.band_count});
  }
  for (plan.direction = 0; plan.direction < layout.directions; ++plan.direction) {
    plan.index = layout.band_count++;
    plan.origin = window_.begin[plan.direction];
    plan.steps = window_.end[plan.direction] - plan.origin;
    place_rows(plan);
    bands.push_back(plan);
  }
  stages.back().end = layout.band_count;
}

template <class T>
void Plan<T>::place_columns(BandPlan& band) const {
  const int slower = bands.empty() ? 0 : bands.back().padded_end;
  band.padded_end = slower + padded(band.units);
  band.input_column = band.recurrent() ? padded(band.units) : 0;
  band.input_end = band.input_column + padded(layout.inputs + 2);
  band.slower_end = band.input_end + slower;
  band.own_column = band.recurrent() ? 0 : band.slower_end;
}

// How much of an operand row can be non-zero at a position where the band fires.
template <class T>
int Plan<T>::live_width(const BandPlan& band, int64_t position) const {
  const int64_t before = band.direction == 1 ? position + 1 : position - 1;
  const bool all_start = before < band.origin || before == band.origin + band.steps;
  if (window_.has_state && (all_start || problem_.rows(before) < problem_.rows(position))) {
    return std::max(band.slower_end, band.own_column + padded(band.units));
  }
  for (int index = band.direction; index < band.index; index += layout.directions) {
    const BandPlan& source = bands[index];
    if (source.recurrent() ||
        (!all_start && problem_.schedule(0).wait(source.period, before) == 0)) {
      return band.column_of(source) + padded(source.units);
    }
  }
  return band.input_end;
}

// A bound on `live_width` that takes no pass over the firings.
template <class T>
int Plan<T>::widest(const BandPlan& band) const {
  const Schedule schedule{band.steps, problem_.clock + band.origin, band.direction == 1};
  const bool starts_anywhere = problem_.packed() && schedule.reverse;
  if (window_.has_state && (starts_anywhere || schedule.wait(band.period, 0) == 0)) {
    return std::max(band.slower_end, band.own_column + padded(band.units));
  }
  for (int index = band.direction; index < band.index; index += layout.directions) {
    const BandPlan& source = bands[index];
    if (source.recurrent() || can_fire_consecutively(band.period, source.period)) {
      return band.column_of(source) + padded(source.units);
    }
  }
  return band.input_end;
}

// Under reset, a slower band's h is zero before most firings. For cuBLAS, firings are sorted by
// their live width, so that each group of rows is one product without those columns. Smaller
// products keep their order and their zeros, and share a launch.
template <class T>
void Plan<T>::place_rows(BandPlan& band) {
  const Schedule schedule{band.steps, problem_.clock + band.origin, false};
  band.firings = schedule.firings(band.period);
  const int64_t first_wait = schedule.wait(band.period, 0);
  const auto position = [&](int64_t firing) {
    return band.origin + first_wait + firing * band.period;
  };
  band.width = widest(band);
  band.rows = problem_.packed() ? 0 : band.firings * problem_.batch;
  for (int64_t firing = 0; problem_.packed() && firing < band.firings; ++firing) {
    band.rows += problem_.rows(position(firing));
  }
  band.cublas = static_cast<double>(band.rows) * layout.sums(band) * band.width >=
                context.options.min_cublas_product;
  const bool sorted = band.cublas && !problem_.config.hold && band.width > band.input_end;

  std::vector<RowGroup>& groups = row_groups.emplace_back();
  band.first_rows = -1;
  if (!sorted && !problem_.packed()) {
    groups.push_back({0, static_cast<int>(band.rows), band.width});
    return;
  }
  std::map<int, std::vector<int64_t>, std::greater<>> by_width;
  for (int64_t firing = 0; firing < band.firings; ++firing) {
    by_width[sorted ? live_width(band, position(firing)) : band.width].push_back(firing);
  }
  band.first_rows = static_cast<int64_t>(table_.size());
  table_.resize(band.first_rows + band.firings);
  int row = 0;
  for (const auto& [width, firings] : by_width) {
    const int begin = row;
    for (const int64_t firing : firings) {
      table_[band.first_rows + firing] = row;
      row += static_cast<int>(problem_.rows(position(firing)));
    }
    groups.push_back({begin, row, width});
  }
  band.width = groups.empty() ? band.input_end : groups.front().width;
}

// `record_widths` bounds the total. Gates come first, where they are aligned.
template <class T>
void Plan<T>::place_in_reserve() {
  const auto place = [&](int64_t BandPlan::* buffer, int width, int64_t rows_before) {
    for (BandPlan& band : bands) {
      band.*buffer = reserve_used + rows_before * band.units * width;
      reserve_used = band.*buffer + band.rows * band.units * width;
      firing_bytes += band.rows * band.units * width * sizeof(T);
    }
  };
  place(&BandPlan::gates, layout.gates, 0);
  place(&BandPlan::h, 1, layout.batch);
  if (layout.gated() && layout.save) place(&BandPlan::c_before, 1, 0);
}

template <class T>
void Plan<T>::place_in_scratch(BandPlan& band, NeedsInputGrad needs) {
  const bool forward = pass == Pass::kForward;
  const int sums = layout.sums(band), bytes = element_bytes(layout.dtype);
  band.operand_begin = forward ? band.input_column : needs.weights ? 0 : band.width;
  const int64_t operands = band.rows * (band.width - band.operand_begin);
  firing_bytes += operands * bytes;
  band.operands = take_operands(operands);
  band.weights = take_operands(int64_t{sums} * band.width);
  band.tiles = take(4 * band.tiling.slots * band.tiling.slot_quads);
  band.fragments =
      take_operands(band.mma.blocks * band.mma.block_fragments() * kFragmentBytes / bytes);
  band.carry = take(2 * layout.batch * band.units);
  if (band.method == Method::kStepwise) {
    band.step_inputs = take_operands(layout.batch * padded(forward ? band.units : sums));
    band.step_outputs = take(layout.batch * padded(forward ? sums : band.units));
  }
  if (forward) return;

  band.d_sums = take_operands(band.rows * padded(sums));
  if (band.recurrent()) {
    band.d_h = take((layout.batch + band.rows) * band.units) + layout.batch * band.units;
  }
  band.d_operand_begin = needs.input ? band.input_column : band.input_end;
  band.d_operands = take(band.rows * (band.width - band.d_operand_begin));
  if (needs.weights && band.rows > 0) {
    band.d_weight_parts = band.cublas ? 1 : parts_for(sums, band.width, band.rows);
  }
  band.d_weights = take(int64_t{band.d_weight_parts} * sums * band.width);
}

template <class T>
int64_t Plan<T>::take(int64_t count) {
  constexpr int kCacheLine = 128 / sizeof(T);
  scratch_used = round_up(scratch_used, kCacheLine) + count;
  return scratch_used - count;
}

template <class T>
int64_t Plan<T>::take_operands(int64_t count) {
  const int per_number = sizeof(T) / element_bytes(layout.dtype);
  return take(ceil_div(count, per_number)) * per_number;
}

template class Plan<float>;
template class Plan<double>;
template float* allocate_scratch(int64_t, const Context&);
template double* allocate_scratch(int64_t, const Context&);

}  // namespace cwt::cuda
