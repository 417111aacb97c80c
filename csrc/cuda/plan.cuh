// The host's side of a pass: the order of the bands, their methods and their buffers.
#pragma once

#include <vector>

#include "cuda/elementwise.cuh"
#include "cuda/passes.h"

namespace cwt::cuda {

struct NeedsInputGrad {
  bool input = false, weights = false;
};

// The positions that each direction covers. Only inference takes less than the whole.
struct Window {
  int64_t begin[2], end[2];
  bool has_state;

  static Window whole(const Problem& problem) {
    return {{0, 0}, {problem.steps, problem.steps}, problem.h0.given};
  }
};

// Rows of a band whose operands are zero from `width` on.
struct RowGroup {
  int begin, end, width;
};

template <class T>
class Plan {
 public:
  const Pass pass;
  const Context& context;
  Layout<T> layout = {};
  std::vector<BandPlan> bands;
  std::vector<std::vector<RowGroup>> row_groups;  // of each band, widest first
  // In the forward order: one recurrent band, or parallel bands that never read one another.
  std::vector<Span> stages;
  int64_t reserve_used = 0, scratch_used = 0;
  int64_t firing_bytes = 0;  // the part of both that grows with the number of steps

  Plan(const Problem& problem, Pass pass, const Window& window, bool save, NeedsInputGrad needs,
       const Context& context);

  // Takes the memory, and queues the copy of a long table to it. Unless the pass saves, the
  // reserve is part of the scratch.
  void bind(T* scratch, const View& reserve);

  Span all() const { return {0, layout.band_count}; }

  template <class... Jobs>
  void run(const Task<Jobs>&... tasks) const {
    launch_elementwise(context.stream, layout, bands, tasks...);
  }

  // Matrices in the scratch: in T, and in the call's dtype.
  Matrix matrix(int64_t offset, int64_t rows, int columns, int stride) const {
    return {layout.scratch + offset, static_cast<int>(rows), columns, stride};
  }

  Matrix operand_matrix(int64_t offset, int64_t rows, int columns, int stride) const {
    return {reinterpret_cast<char*>(layout.scratch) + offset * element_bytes(layout.dtype),
            static_cast<int>(rows), columns, stride};
  }

  Matrix operands(const BandPlan& band, Span rows, Span columns) const {
    return operand_matrix(band.operand(rows.begin) + columns.begin, rows.end - rows.begin,
                          columns.end - columns.begin, band.width - band.operand_begin);
  }

  Matrix weights(const BandPlan& band, Span columns) const {
    return operand_matrix(band.weights + columns.begin, layout.sums(band),
                          columns.end - columns.begin, band.width);
  }

 private:
  const Problem& problem_;
  const Window window_;
  std::vector<UnitSegment> segments_;
  std::vector<int64_t> table_;
  int64_t table_start_ = 0, reserve_start_ = 0;  // in the scratch

  void tabulate_packed_rows();
  void add_band(const Band& band);
  void place_columns(BandPlan& band) const;
  int live_width(const BandPlan& band, int64_t position) const;
  int widest(const BandPlan& band) const;
  void place_rows(BandPlan& band);
  void place_in_reserve();
  void place_in_scratch(BandPlan& band, NeedsInputGrad needs);
  int64_t take(int64_t count);
  int64_t take_operands(int64_t count);
};

// Allocates through torch.
template <class T>
T* allocate_scratch(int64_t count, const Context& context);

}  // namespace cwt::cuda
