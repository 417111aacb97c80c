// A layer's fixed description, with its groups gathered into bands of equal period.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "core/cell.h"
#include "core/require.h"

namespace cwt {

// Far beyond any real layer, and small enough that no sum or product of sizes overflows.
constexpr int64_t kMaxUnits = int64_t{1} << 24;
constexpr int64_t kMaxTime = int64_t{1} << 62;

// Units that are adjacent both in the layer and in their band.
struct Segment {
  int64_t unit;    // the first one's index in the layer
  int64_t offset;  // and in the band
  int64_t size;
};

// All the units of one period. They fire together and read the same units.
struct Band {
  int64_t period;
  int64_t size;
  std::vector<Segment> segments;
};

struct LayerConfig {
  Cell cell;
  bool hold;
  int64_t hidden_size = 0;
  std::vector<Band> bands;  // fastest first, so a band reads itself and those after it

  LayerConfig(const std::string& cell_name, const std::vector<int64_t>& periods,
              const std::vector<int64_t>& group_sizes, bool hold)
      : cell(parse_cell(cell_name)), hold(hold) {
    require(!periods.empty() && periods.size() == group_sizes.size(),
            "periods and group_sizes must be equally long and not empty");
    for (size_t group = 0; group < periods.size(); ++group) {
      add_group(periods[group], group_sizes[group]);
    }
    require(cell != Cell::kGru || bands.back().period == 1, "the GRU cell takes only periods of 1");
  }

  int64_t gates() const { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

 private:
  static Cell parse_cell(const std::string& name) {
    if (name == "lstm") return Cell::kLstm;
    if (name == "gru") return Cell::kGru;
    if (name == "tanh") return Cell::kTanh;
    if (name == "relu") return Cell::kRelu;
    refuse("unknown cell '", name, "'");
  }

  void add_group(int64_t period, int64_t size) {
    require(period >= 1 && period <= kMaxTime, "a period must be from 1 to 2^62, not ", period);
    require(size >= 1, "a group must have at least one unit, not ", size);
    require(size <= kMaxUnits - hidden_size, "a layer can have at most ", kMaxUnits, " units");
    auto band = std::find_if(bands.begin(), bands.end(),
                             [&](const Band& other) { return other.period >= period; });
    if (band == bands.end() || band->period != period) band = bands.insert(band, {period, 0, {}});
    if (!band->segments.empty() &&
        band->segments.back().unit + band->segments.back().size == hidden_size) {
      band->segments.back().size += size;
    } else {
      band->segments.push_back({hidden_size, band->size, size});
    }
    band->size += size;
    hidden_size += size;
  }
};

}  // namespace cwt
