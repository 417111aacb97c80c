#include <cstring>

#include "cuda/plan.cuh"

namespace cwt::cuda {
namespace {

// Tables travel as kernel arguments. Unlike a copy from host memory, that never waits for the
// stream, and a CUDA graph keeps the values.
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
    stream.launch(upload_kernel, dim3(1), kMaxThreads, 0, parcel);
  }
}

// Returns the index of the first word added.
template <class Item>
size_t append_words(std::vector<int64_t>& words, const std::vector<Item>& items) {
  const size_t start = words.size(), bytes = items.size() * sizeof(Item);
  words.resize(start + ceil_div(bytes, sizeof(int64_t)));
  if (bytes > 0) std::memcpy(words.data() + start, items.data(), bytes);
  return start;
}

Method method_for(const LayerConfig& config, const Band& band) {
  if (!keeps_state(band.period, config.hold)) return Method::kParallel;
  return band.size <= kMaxBlockUnits ? Method::kLoop : Method::kStepwise;
}

// Whether a parallel band can fire on the step after one of the tracks from `first` on did.
bool can_follow(int64_t period, const std::vector<Track>& tracks, int first) {
  return std::any_of(tracks.begin() + first, tracks.end(), [&](const Track& other) {
    return can_fire_consecutively(period, other.period);
  });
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

void check_kernels(int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device), "select the device");
  check(cudaFuncGetAttributes(&attributes, upload_kernel), "load the kernels");
}

bool fits_on_chip(const LayerConfig& config, int scalar_bytes, int device) {
  const Limits limits(device);
  for (const Band& band : config.bands) {
    const Method method = method_for(config, band);
    if (method == Method::kStepwise) return false;
    if (method == Method::kParallel) continue;
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      const int units = static_cast<int>(band.size);
      if (!Tiling(config, units, pass, scalar_bytes, INT64_MAX, limits).on_chip()) return false;
    }
  }
  return true;
}

template <class T>
Plan<T>::Plan(const Problem& problem, Pass pass, Needs needs, const View& reserve,
              const Stream& stream, Library& library)
    : pass(pass), stream(stream), problem_(problem), library_(library) {
  const LayerConfig& config = problem.config;
  layout.steps = problem.steps;
  layout.batch = problem.batch;
  layout.clock = problem.clock;
  layout.inputs = static_cast<int>(problem.input_size);
  layout.hidden = static_cast<int>(config.hidden_size);
  layout.gates = static_cast<int>(config.gates());
  layout.directions = static_cast<int>(problem.directions);
  layout.cell = config.cell;
  if (problem.packed()) tabulate_packed_rows();
  for (auto band = config.bands.rbegin(); band != config.bands.rend(); ++band) add_band(*band);

  // An LSTM's gates come first, where they are aligned. cuda.py bounds the reserve's total.
  place_rows(&Track::gates, layout.gates, reserve_used);
  place_rows(&Track::h, 1, reserve_used);
  if (layout.lstm()) place_rows(&Track::c_before, 1, reserve_used);
  if (pass == Pass::kBackward) {
    place_rows(&Track::d_sums, layout.gates, scratch_used_);
    place_rows(&Track::d_h, 1, scratch_used_);
  }
  for (Track& track : tracks) place_in_scratch(track, needs);
  allocate_and_upload(reserve);
}

template <class T>
void Plan<T>::tabulate_packed_rows() {
  tables_.resize(problem_.batch);
  int64_t first_row = 0;
  for (int64_t position = 0; position < problem_.steps; ++position) {
    const int64_t going_on = position + 1 < problem_.steps ? problem_.rows(position + 1) : 0;
    std::fill(tables_.begin() + going_on, tables_.begin() + problem_.rows(position), position + 1);
    tables_.push_back(first_row);
    first_row += problem_.rows(position);
  }
}

template <class T>
void Plan<T>::add_band(const Band& band) {
  const Schedule schedule = problem_.schedule(0);
  Track track = {};
  track.period = band.period;
  track.firings = schedule.firings(band.period);
  track.units = static_cast<int>(band.size);
  track.first_rank = static_cast<int>(units_.size());
  for (const Segment& segment : band.segments) {
    for (int64_t i = 0; i < segment.size; ++i) units_.push_back(static_cast<int>(segment.unit + i));
  }

  if (problem_.packed()) {
    track.first_rows = static_cast<int64_t>(tables_.size());
    for (int64_t position = schedule.wait(band.period, 0); position < problem_.steps;
         position += band.period) {
      tables_.push_back(track.rows);
      track.rows += problem_.rows(position);
    }
  } else {
    track.rows = track.firings * problem_.batch;
  }

  track.method = method_for(problem_.config, band);
  if (track.method == Method::kLoop) {
    track.tiling = Tiling(problem_.config, track.units, pass, sizeof(T),
                          problem_.batch * problem_.directions, stream.limits);
  }

  if (stages.empty() || track.recurrent() || can_follow(band.period, tracks, stages.back().begin)) {
    stages.push_back({layout.track_count, layout.track_count});
  }
  for (track.direction = 0; track.direction < layout.directions; ++track.direction) {
    track.index = layout.track_count++;
    track.width = layout.operand_column(reads_state(track) ? track.first_rank + track.units : 0);
    track.bulk_width = track.width - (track.recurrent() ? track.units : 0);
    tracks.push_back(track);
  }
  stages.back().end = layout.track_count;
}

// Whether any h that the track is wired to can be non-zero on a step before it fires.
template <class T>
bool Plan<T>::reads_state(const Track& track) const {
  if (track.recurrent() || can_follow(track.period, tracks, 0)) return true;
  const bool starts_anywhere = problem_.packed() && track.direction == 1;
  return problem_.h0 &&
         (starts_anywhere || problem_.schedule(track.direction).wait(track.period, 0) == 0);
}

// Gives every track a buffer of `width` numbers for each unit of each row, from `used` on.
template <class T>
void Plan<T>::place_rows(int64_t Track::* buffer, int width, int64_t& used) {
  for (Track& track : tracks) {
    if (buffer == &Track::d_h && !track.recurrent()) continue;
    track.*buffer = used + layout.batch * track.units * width;
    used = track.*buffer + track.rows * track.units * width;
  }
}

template <class T>
void Plan<T>::place_in_scratch(Track& track, Needs needs) {
  const bool forward = pass == Pass::kForward;
  const int sums = layout.gates * track.units;
  track.operand_width = forward ? track.bulk_width : needs.weights ? track.width : 0;
  track.operand_stride = round_up(track.operand_width, 4);
  track.operands = take_scratch(track.rows * track.operand_stride);
  track.weight_width = track.method == Method::kLoop ? track.bulk_width : track.width;
  track.weight_stride = round_up(track.weight_width, 4);
  track.weights = take_scratch(int64_t{sums} * track.weight_stride);
  track.tiles = take_scratch(4 * track.tiling.slots * track.tiling.slot_quads);
  if (track.method == Method::kStepwise) {
    const int inputs = forward ? track.units : sums, outputs = forward ? sums : track.units;
    track.step_parts = parts_for(layout.batch, outputs, inputs, library_);
    track.step_inputs = take_scratch(layout.batch * inputs);
    track.step_outputs = take_scratch(track.step_parts * layout.batch * outputs);
  }
  if (!forward) place_gradients(track, needs);
}

template <class T>
void Plan<T>::place_gradients(Track& track, Needs needs) {
  const int sums = layout.gates * track.units;
  track.d_c = take_scratch(layout.batch * track.units);

  // A parallel band's own columns hold nothing but the initial state.
  const int first_h = layout.operand_column(0), own_h = layout.operand_column(track.first_rank);
  const int end = needs.state ? track.bulk_width : std::min(track.bulk_width, own_h);
  track.d_operand_begin = needs.input ? 0 : first_h;
  track.d_operand_end = end == first_h && needs.input ? layout.inputs : end;
  track.d_operand_stride = round_up(track.d_operand_end - track.d_operand_begin, 4);
  track.d_operands = take_scratch(track.rows * track.d_operand_stride) - track.d_operand_begin;

  if (needs.weights) track.d_weight_parts = parts_for(sums, track.width, track.rows, library_);
  track.d_weights = take_scratch(int64_t{track.d_weight_parts} * sums * track.operand_stride);
}

template <class T>
int64_t Plan<T>::take_scratch(int64_t count) {
  constexpr int kCacheLine = 128 / sizeof(T);
  scratch_used_ = round_up(scratch_used_, kCacheLine) + count;
  return scratch_used_ - count;
}

template <class T>
void Plan<T>::allocate_and_upload(const View& reserve) {
  std::vector<int64_t> words;
  append_words(words, tracks);
  const size_t units = append_words(words, units_), tables = append_words(words, tables_);
  const int64_t start = take_scratch(words.size() * (sizeof(int64_t) / sizeof(T)));

  const int device = problem_.input.device;
  layout.reserve = checked_buffer<T>("the reserve", reserve, reserve_used, device);
  layout.scratch = checked_buffer<T>("the scratch", library_.allocate_scratch(scratch_used_),
                                     scratch_used_, device);
  int64_t* target = reinterpret_cast<int64_t*>(layout.scratch + start);
  layout.tracks = reinterpret_cast<const Track*>(target);
  layout.units = reinterpret_cast<const int*>(target + units);
  layout.tables = problem_.packed() ? target + tables : nullptr;
  upload(words, target, stream);
}

template class Plan<float>;
template class Plan<double>;

}  // namespace cwt::cuda
