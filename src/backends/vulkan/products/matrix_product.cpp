// A 16-bit product on cooperative matrices. A group's subgroups stand `down` by `across` over its tile, and
// where that is small, `deep` of them take turns at the depth. The sums then pass through shared memory, so
// that a thread gets neighbouring columns for the epilogue.
#include <algorithm>

#include "backends/vulkan/kernels/instructions.hpp"
#include "backends/vulkan/products/factors.hpp"
#include "backends/vulkan/products/products.hpp"
#include "backends/vulkan/spirv/matrices.hpp"

namespace plait::detail::vulkan {
namespace {

struct MatrixTiling {
  Stage stage;
  int64_t down = 1, across = 1, deep = 1;
  /// How many of a subgroup's rows go to the epilogue at a time.
  int64_t band = 0;

  int64_t subgroups() const { return down * across * deep; }
  int64_t own_rows() const { return stage.rows / down; }
  int64_t own_columns() const { return stage.columns / across; }
  int64_t sum_pitch() const { return stage.columns / 4 + 1; }
  int64_t sums_size() const { return deep * down * band * sum_pitch(); }
};

/// The largest that leaves a big GPU few idle processors.
Stage choose_tile(const ContractionStep& step, int64_t room) {
  constexpr int64_t groups_to_fill = 64, most_carried = 8 * group_threads;
  Stage stage = {std::clamp<int64_t>(power_of_two_above(step.rows()), 16, 128),
                 std::clamp<int64_t>(power_of_two_above(step.columns()), 32, 128),
                 std::clamp<int64_t>(power_of_two_above(ceil_div(step.depth(), half_lanes)), 4, 32)};
  while (element_count(stage.tiles(step)) < groups_to_fill && std::max(stage.rows, stage.columns) > 32)
    (stage.columns >= stage.rows ? stage.columns : stage.rows) /= 2;
  while (stage.size() > room || (stage.rows + stage.columns) * stage.vectors > most_carried)
    stage.vectors /= 2;
  // Half as wide again, a tile reads a sixth less for its arithmetic.
  const Stage wide = {stage.rows, 192, stage.vectors};
  if (stage.rows == 128 && stage.columns == 128 && step.columns() % wide.columns == 0 &&
      wide.size() <= room && element_count(wide.tiles(step)) >= groups_to_fill)
    return wide;
  return stage;
}

MatrixTiling choose_matrix_tiling(const ContractionStep& step, const Abilities& abilities) {
  const int64_t room = abilities.shared_bytes / vector_bytes;
  MatrixTiling tiling = {choose_tile(step, room)};
  const Stage& stage = tiling.stage;
  const int64_t subgroups = std::min<int64_t>(8, group_threads / abilities.subgroup_threads);
  tiling.band = abilities.matrix.rows;
  while (tiling.subgroups() < subgroups) {
    const bool may_deepen = 2 * tiling.deep * abilities.matrix.depth <= stage.vectors * half_lanes &&
                            2 * tiling.sums_size() <= room;
    const int64_t longest = std::max(tiling.own_rows(), tiling.own_columns());
    if (longest > 32 || (longest > 16 && !may_deepen)) {
      (tiling.own_columns() == longest ? tiling.across : tiling.down) *= 2;
    } else if (may_deepen) {
      tiling.deep *= 2;
    } else {
      break;
    }
  }
  constexpr int64_t least_sums_room = 2400;
  while (tiling.band < tiling.own_rows() &&
         2 * tiling.sums_size() <= std::min(room, std::max<int64_t>(stage.size(), least_sums_room)))
    tiling.band *= 2;
  return tiling;
}

class MatrixProduct {
 public:
  MatrixProduct(const ContractionStep& step, const StepContext& context)
      : step_(step),
        shape_(context.abilities.matrix),
        tiling_(choose_matrix_tiling(step, context.abilities)),
        lanes_(lanes_for(step.epilogue, context)),
        shader_(context, largest_contraction_index(step), static_cast<int>(tiling_.subgroups())) {
    const Value subgroup = matrices_.subgroup();
    across_ = subgroup & (tiling_.across - 1);
    down_ = subgroup / tiling_.across & (tiling_.down - 1);
    deep_ = subgroup / (tiling_.across * tiling_.down);
    sums_.resize(tiling_.own_rows() / shape_.rows);
    for (auto& row : sums_) {
      for (int64_t column = 0; column < tiling_.own_columns(); column += shape_.columns)
        row.push_back(matrices_.zero());
    }
  }

  Launch launch() {
    const Stage& stage = tiling_.stage;
    const Coordinates corner = for_each_stage(shader_, step_, stage, memory_, [&] { multiply(); });
    shader_.for_range(0, down_.like(tiling_.own_rows()), tiling_.band, [&](Value first) {
      for (int64_t row = 0; row < tiling_.own_rows(); row += tiling_.band)
        shader_.when(same(first, row), [&] { store_band(row); });
      shader_.barrier();
      finish_band(corner, first);
      shader_.barrier();
    });
    // Matrices are several times as fast as plain arithmetic.
    return shader_.launch(element_count(stage.tiles(step_)),
                          stage.rows * stage.columns * (step_.depth() / 4 + 64));
  }

 private:
  void multiply() const {
    const int64_t pitch = tiling_.stage.pitch(), piece = shape_.depth / half_lanes;
    const Value top = down_ * (tiling_.own_rows() * pitch) + deep_ * piece,
                left = (across_ * tiling_.own_columns() + tiling_.stage.rows) * pitch + deep_ * piece;
    for (int64_t k = 0; k < tiling_.stage.vectors; k += tiling_.deep * piece) {
      std::vector<Matrices::Factor> columns;
      for (int64_t column = 0; column < tiling_.own_columns(); column += shape_.columns)
        columns.push_back(matrices_.right(left + (column * pitch + k), pitch, true));
      for (int64_t i = 0; const auto& sums : sums_) {
        const Matrices::Factor rows = matrices_.left(top + (i++ * shape_.rows * pitch + k), pitch);
        for (std::size_t j = 0; j < sums.size(); ++j) matrices_.add_product(sums[j], rows, columns[j]);
      }
    }
  }

  void store_band(int64_t first) const {
    const int64_t pitch = tiling_.sum_pitch();
    const Value start =
        (deep_ * tiling_.down + down_) * (tiling_.band * pitch) + across_ * (tiling_.own_columns() / 4);
    for (int64_t row = 0; row < tiling_.band; row += shape_.rows) {
      for (int64_t j = 0; const Matrices::Sum sum : sums_[(first + row) / shape_.rows])
        matrices_.store(sum, start + (row * pitch + j++ * shape_.columns / 4), pitch);
    }
  }

  /// Of a run of lanes in the stored bands.
  Values totals(Value line, Value column) const {
    Values sums;
    for (int64_t turn = 0; turn < tiling_.deep; ++turn) {
      const Value start = (line + turn * tiling_.down * tiling_.band) * tiling_.sum_pitch();
      Values words;
      for (int64_t lane = 0; lane < lanes_; lane += lanes_ < 4 ? 1 : 4)
        words = joined(words, lanes_ < 4 ? Values{memory_.word(4 * start + column + lane).get()}
                                         : memory_.get(start + ((column + lane) >> 2)));
      const Values terms = unpacked(words, f32);
      if (turn == 0) sums = terms;
      for (int64_t lane = 0; turn > 0 && lane < lanes_; ++lane) sums[lane] = sums[lane] + terms[lane];
    }
    return sums;
  }

  void finish_band(const Coordinates& corner, Value first_row) {
    const int64_t line_runs = tiling_.stage.columns / lanes_, runs = tiling_.down * tiling_.band * line_runs,
                  threads = shader_.threads();
    // A short epilogue mostly waits for its loads, so it starts several at once.
    const bool is_short = lanes_ >= 4 && step_.epilogue.instructions.size() <= 12 && threads >= line_runs;
    const int64_t chunks =
        is_short ? std::gcd(std::max<int64_t>(runs / threads, 1), threads % line_runs == 0 ? 4 : 3) : 1;
    const Value rows = shader_.index(step_.rows()), columns = shader_.index(step_.columns());
    shader_.for_range(shader_.thread(), runs, chunks * threads, [&](Value first) {
      std::vector<Place> places;
      Values sums;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        // Where they can, the chunks show the compiler that they share their columns.
        const bool is_even = threads % line_runs == 0;
        const Value run = is_even ? first : first + chunk * threads, line = run / line_runs;
        const Value own = (run - line * line_runs) * lanes_, column = corner[2] + shader_.as_index(own);
        const Value own_line = is_even ? line + chunk * threads / line_runs : line;
        const Value row = corner[1] + shader_.as_index(own_line / tiling_.band * tiling_.own_rows() +
                                                       first_row + (own_line & (tiling_.band - 1)));
        places.push_back({{corner[0], least(row, rows - 1), column}, row < rows});
        sums = joined(sums, totals(own_line, own));
      }
      shader_.when(*places[0].stores & (places[0].at[2] < columns),
                   [&] { InstructionWriter(shader_, step_.epilogue).write_all(places, lanes_, sums); });
    });
  }

  const ContractionStep& step_;
  Abilities::Matrix shape_;
  MatrixTiling tiling_;
  int64_t lanes_;
  Shader shader_;
  SharedVectors memory_ = shader_.vectors(std::max(tiling_.stage.size(), tiling_.sums_size()));
  Matrices matrices_{shader_, factor_type(step_), memory_};
  Value across_, down_, deep_;
  std::vector<std::vector<Matrices::Sum>> sums_;
};

}  // namespace

Launch matrix_product_launch(const ContractionStep& step, const StepContext& context) {
  return MatrixProduct(step, context).launch();
}

}  // namespace plait::detail::vulkan
