// The time loop of a GRU, and its gradient, for f32. Each thread takes some sequences through every step, so
// threads never wait for each other and the recurrent weights stay in each one's cache.
#include "backends/cpu/gemm.hpp"
#include "backends/cpu/machine.hpp"
#include "backends/cpu/task.hpp"
#include "ops/kernel_ops.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/gru.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

HWY_INLINE Vector activate(GateActivation activation, Vector x) {
  switch (activation) {
    case GateActivation::relu: return maximum(x, splat(0));
    case GateActivation::tanh: return tanh(x);
    case GateActivation::sigmoid: return sigmoid(x);
    case GateActivation::hard_sigmoid:
      return minimum(maximum(hn::MulAdd(x, splat(0.2F), splat(0.5F)), splat(0)), splat(1));
    default: return x;
  }
}

/// `gradient` taken back through an activation that gave `y`.
HWY_INLINE Vector deactivate(GateActivation activation, Vector y, Vector gradient) {
  switch (activation) {
    case GateActivation::relu: return hn::IfThenElseZero(hn::Gt(y, splat(0)), gradient);
    case GateActivation::tanh: return gradient * hn::NegMulAdd(y, y, splat(1));
    case GateActivation::sigmoid: return gradient * y * (splat(1) - y);
    case GateActivation::hard_sigmoid:
      return hn::IfThenElseZero(hn::And(hn::Gt(y, splat(0)), hn::Lt(y, splat(1))), gradient * splat(0.2F));
    default: return gradient;
  }
}

/// What both passes share: the packed weights, and the walk over blocks of sequences.
class GruTask : public Task {
 public:
  void run(const Frame& frame) const override {
    parallel_for(threads(), directions_ * 3, [&](int64_t matrix, int) {
      const float* weights = frame.at<const float>(recurrent_) + matrix * units_ * units_;
      const OffsetMatrix source = transposes_ ? OffsetMatrix{weights, in_order_.data(), by_units_.data()}
                                              : OffsetMatrix{weights, by_units_.data(), in_order_.data()};
      gemm_.pack(source, units_, units_, gemm_.panel_width, packed(frame, matrix));
    });
    const int64_t blocks = ceil_div(batch_, block_rows_);
    parallel_for(threads(), directions_ * blocks, [&](int64_t task, int thread) {
      const int64_t first = task % blocks * block_rows_;
      sweep({frame, thread_scratch<float>(frame, thread), task / blocks, first,
             std::min(block_rows_, batch_ - first)});
    });
  }

 protected:
  struct Block {
    const Frame& frame;
    float* scratch;
    int64_t direction, first, rows;
  };

  /// `states` is an operand shaped `[T,N,D,...]`. Each thread gets `planes` arrays of a padded row for each
  /// sequence.
  GruTask(const CallStep& step, int threads, const BufferView& states, const BufferView& recurrent,
          bool transposes, int planes)
      : step_(step),
        cell_(GruCell::of(step.attributes)),
        steps_(states.window.shape[0]),
        batch_(states.window.shape[1]),
        directions_(states.window.shape[2]),
        units_(recurrent.window.shape[2]),
        padded_(round_up(units_, gemm_.panel_width)),
        stride_(padded_ + 16),
        recurrent_(recurrent),
        transposes_(transposes),
        in_order_(sequence(0, units_)),
        by_units_(in_order_) {
    for (int64_t& offset : by_units_) offset *= units_;
    choose_threads(threads, static_cast<double>(steps_ * batch_ * directions_) *
                                static_cast<double>(3 * padded_ * (units_ + 32)) / (2 * lanes));
    const int64_t blocks = round_up(ceil_div(batch_, 48), ceil_div(this->threads(), directions_));
    block_rows_ = ceil_div(batch_, blocks);
    for (int64_t row = 0; row < block_rows_; ++row) row_offsets_.push_back(row * stride_);
    reserve_shared(directions_ * 3 * units_ * padded_ * sizeof(float));
    reserve_for_each_thread(planes * block_rows_ * stride_ * sizeof(float));
  }

  virtual void sweep(const Block& block) const = 0;

  float* plane(const Block& block, int index, int64_t row = 0) const {
    return block.scratch + (index * block_rows_ + row) * stride_;
  }

  /// Plane `to` becomes, or has added, plane `from` times one gate's weights.
  void multiply(const Block& block, int from, int gate, int to, bool accumulates = false) const {
    const int64_t width = gemm_.panel_width;
    // A panel at a time, so that it is still near when the next strip of rows needs it.
    for (int64_t column = 0; column < units_; column += width) {
      gemm_.multiply({.rows = block.rows,
                      .columns = std::min(width, units_ - column),
                      .depth = units_,
                      .a = {plane(block, from), row_offsets_.data(), in_order_.data()},
                      .b = packed(block.frame, block.direction * 3 + gate) + column * units_,
                      .b_depth_stride = width,
                      .b_panel_stride = 0,
                      .c = plane(block, to) + column,
                      .c_stride = stride_,
                      .accumulates = accumulates});
    }
  }

  /// A sequence's row of an operand `[T,N,D,gates * H]`, or of one without `T` at time 0. Null if it is
  /// absent.
  float* row_of(const Block& block, const BufferView& view, int64_t time, int64_t row,
                int64_t gates = 1) const {
    return view.buffer < 0
               ? nullptr
               : block.frame.at<float>(view) +
                     ((time * batch_ + block.first + row) * directions_ + block.direction) * gates * units_;
  }

  static bool has_ended(const Block& block, const BufferView& lengths, int64_t time, int64_t row) {
    return lengths.buffer >= 0 && time >= block.frame.at<int64_t>(lengths)[block.first + row];
  }

  void clear(float* row, int64_t gates = 1) const {
    if (row != nullptr) std::fill_n(row, gates * units_, 0.0F);
  }

  /// Calls `body(read, write)` for each vector of the units. Reading a null row gives `absent`, and writing
  /// one nothing.
  template <class Body>
  HWY_INLINE void for_units(const Body& body) const {
    for (int64_t unit = 0; unit < units_; unit += lanes) {
      const Partial partial(units_ - unit);
      body([&](const float* row,
               float absent = 0) { return row != nullptr ? partial.load(row + unit) : splat(absent); },
           [&](Vector value, float* row) { row != nullptr ? partial.store(value, row + unit) : void(); });
    }
  }

  /// In an operand with `gates` blocks of units, going forward through the loop.
  int64_t distance_to_next_step(const Block& block, int64_t gates) const {
    return (cell_.runs_backward(block.direction) ? -1 : 1) * batch_ * directions_ * gates * units_;
  }

  /// One gate's part of a row of three.
  float* gate_of(float* row, int gate) const { return row != nullptr ? row + gate * units_ : nullptr; }

  const Gemm& gemm_ = gemm();
  const CallStep& step_;
  GruCell cell_;
  int64_t steps_, batch_, directions_, units_;

 private:
  float* packed(const Frame& frame, int64_t matrix) const {
    return shared_scratch<float>(frame, 0) + matrix * units_ * padded_;
  }

  int64_t padded_, stride_, block_rows_ = 0;
  const BufferView& recurrent_;
  bool transposes_;
  Ints in_order_, by_units_, row_offsets_;
};

class GruForwardTask final : public GruTask {
 public:
  GruForwardTask(const CallStep& step, int threads)
      : GruTask(step, threads, step.inputs[projected], step.inputs[1], true, plane_count) {}

 private:
  enum Input : std::uint8_t { projected, init_state = 2, secondary_bias, mask, lengths };
  enum Output : std::uint8_t { output, last_state, gates, candidate };
  /// The gates' planes hold their recurrent products, and then the gates themselves.
  enum Plane : std::uint8_t { state, seen, update, reset, proposal, plane_count };

  HWY_FLATTEN void sweep(const Block& block) const override {
    const std::vector<BufferView>& in = step_.inputs;
    for (int64_t row = 0; row < block.rows; ++row)
      std::copy_n(row_of(block, in[init_state], 0, row), units_, plane(block, state, row));
    for (int64_t i = 0; i < steps_; ++i) {
      const int64_t time = cell_.runs_backward(block.direction) ? steps_ - 1 - i : i;
      const Plane source = in[mask].buffer >= 0 ? seen : state;
      for (int64_t row = 0; row < block.rows && source == seen; ++row) {
        for_units([&](auto read, auto write) {
          write(read(plane(block, state, row)) * read(row_of(block, in[mask], time, row)),
                plane(block, seen, row));
        });
      }
      multiply(block, source, cell_.update_block(), update);
      multiply(block, source, cell_.reset_block(), reset);
      for (int64_t row = 0; row < block.rows; ++row) open_gates(block, time, row, source);
      multiply(block, cell_.reset_after ? source : seen, 2, proposal);
      for (int64_t row = 0; row < block.rows; ++row) advance(block, time, row);
    }
    for (int64_t row = 0; row < block.rows && step_.outputs[last_state].buffer >= 0; ++row) {
      std::copy_n(plane(block, state, row), units_, row_of(block, step_.outputs[last_state], 0, row));
    }
  }

  HWY_INLINE void open_gates(const Block& block, int64_t time, int64_t row, Plane source) const {
    float* x = row_of(block, step_.inputs[projected], time, row, 3);
    const float *x_z = gate_of(x, cell_.update_block()), *x_r = gate_of(x, cell_.reset_block()),
                *u = plane(block, source, row);
    float *z = plane(block, update, row), *r = plane(block, reset, row);
    float* reset_state = cell_.reset_after ? nullptr : plane(block, seen, row);
    const float* next = x + distance_to_next_step(block, 3);
    for_units([&](auto read, auto write) {
      // Each step's rows are far from the last one's, where the hardware would not look.
      unrolled<3>([&](int gate) { prefetch(next + gate * units_); });
      next += lanes;
      write(activate(cell_.update, read(x_z) + read(z)), z);
      const Vector gate = activate(cell_.reset, read(x_r) + read(r));
      write(gate, r);
      write(gate * read(u), reset_state);
    });
  }

  HWY_INLINE void advance(const Block& block, int64_t time, int64_t row) const {
    const std::vector<BufferView>& out = step_.outputs;
    float* y = row_of(block, out[output], time, row);
    float* kept_gates = row_of(block, out[gates], time, row, 3);
    float* kept_candidate = row_of(block, out[candidate], time, row);
    if (has_ended(block, step_.inputs[lengths], time, row)) {
      clear(y);
      clear(kept_gates, 3);
      return clear(kept_candidate);
    }
    const float* x_o = gate_of(row_of(block, step_.inputs[projected], time, row, 3), 2);
    const BufferView& biases = step_.inputs[secondary_bias];
    const float* bias =
        biases.buffer >= 0 ? block.frame.at<float>(biases) + block.direction * units_ : nullptr;
    const float *z_row = plane(block, update, row), *r_row = plane(block, reset, row),
                *product = plane(block, proposal, row);
    float *h = plane(block, state, row), *kept_z = gate_of(kept_gates, cell_.update_block());
    float *kept_r = gate_of(kept_gates, cell_.reset_block()), *kept_o = gate_of(kept_gates, 2);
    const float* next_y = y != nullptr ? y + distance_to_next_step(block, 1) : h;
    for_units([&](auto read, auto write) {
      prefetch(std::exchange(next_y, next_y + lanes));
      const Vector z = read(z_row), r = read(r_row), p = read(h), c = read(product) + read(bias);
      const Vector o =
          activate(cell_.output, cell_.reset_after ? hn::MulAdd(r, c, read(x_o)) : c + read(x_o));
      const Vector next =
          cell_.flip_z ? hn::MulAdd(z, o, (splat(1) - z) * p) : hn::MulAdd(z, p, (splat(1) - z) * o);
      write(next, h);
      write(next, y);
      write(z, kept_z);
      write(r, kept_r);
      write(o, kept_o);
      write(c, kept_candidate);
    });
  }
};

class GruBackwardTask final : public GruTask {
 public:
  GruBackwardTask(const CallStep& step, int threads)
      : GruTask(step, threads, step.inputs[previous], step.inputs[0], false, plane_count) {}

 private:
  enum Input : std::uint8_t {
    previous = 1,
    gates,
    candidate,
    output_gradient,
    state_gradient,
    mask,
    lengths
  };
  /// Each holds a gradient: of the state, of the three recurrent products, and of the state as the gates saw
  /// it.
  enum Plane : std::uint8_t { carried, update, reset, proposal, seen, plane_count };

  HWY_FLATTEN void sweep(const Block& block) const override {
    const std::vector<BufferView>& in = step_.inputs;
    for (int64_t row = 0; row < block.rows; ++row) {
      for_units([&](auto read, auto write) {
        write(read(row_of(block, in[state_gradient], 0, row)), plane(block, carried, row));
      });
    }
    for (int64_t i = 0; i < steps_; ++i) {
      const int64_t time = cell_.runs_backward(block.direction) ? i : steps_ - 1 - i;
      const auto for_running_rows = [&](const auto& body) {
        for (int64_t row = 0; row < block.rows; ++row) {
          if (!has_ended(block, in[lengths], time, row)) body(row);
        }
      };
      for (int64_t row = 0; row < block.rows; ++row) through_output(block, time, row);
      multiply(block, proposal, 2, seen);
      if (!cell_.reset_after) for_running_rows([&](int64_t row) { through_early_reset(block, time, row); });
      multiply(block, update, cell_.update_block(), seen, true);
      multiply(block, reset, cell_.reset_block(), seen, true);
      for_running_rows([&](int64_t row) {
        const float *m = row_of(block, in[mask], time, row), *du = plane(block, seen, row);
        float* dh = plane(block, carried, row);
        for_units([&](auto read, auto write) { write(hn::MulAdd(read(du), read(m, 1), read(dh)), dh); });
      });
    }
    for (int64_t row = 0; row < block.rows; ++row)
      std::copy_n(plane(block, carried, row), units_, row_of(block, step_.outputs[1], 0, row));
  }

  HWY_INLINE void through_output(const Block& block, int64_t time, int64_t row) const {
    const std::vector<BufferView>& in = step_.inputs;
    float* dx = row_of(block, step_.outputs[0], time, row, 3);
    float *dz = plane(block, update, row), *dr = plane(block, reset, row), *dc = plane(block, proposal, row),
          *carry = plane(block, carried, row);
    if (has_ended(block, in[lengths], time, row)) {
      for (float* unused : {dz, dr, dc}) clear(unused);
      return clear(dx, 3);
    }
    float* kept = row_of(block, in[gates], time, row, 3);
    const float *z_row = gate_of(kept, cell_.update_block()), *r_row = gate_of(kept, cell_.reset_block()),
                *o_row = gate_of(kept, 2);
    const float *p_row = row_of(block, in[previous], time, row), *c = row_of(block, in[candidate], time, row),
                *dy = row_of(block, in[output_gradient], time, row);
    float *dx_z = gate_of(dx, cell_.update_block()), *dx_r = gate_of(dx, cell_.reset_block()),
          *dx_o = gate_of(dx, 2);
    for_units([&](auto read, auto write) {
      const Vector z = read(z_row), o = read(o_row), p = read(p_row), dh = read(carry) + read(dy);
      const Vector for_update = deactivate(cell_.update, z, dh * (cell_.flip_z ? o - p : p - o));
      const Vector for_output = deactivate(cell_.output, o, dh * (cell_.flip_z ? z : splat(1) - z));
      write(dh * (cell_.flip_z ? splat(1) - z : z), carry);
      write(for_update, dz);
      write(for_update, dx_z);
      write(for_output, dx_o);
      write(cell_.reset_after ? for_output * read(r_row) : for_output, dc);
      if (!cell_.reset_after) return;
      const Vector for_reset = deactivate(cell_.reset, read(r_row), for_output * read(c));
      write(for_reset, dr);
      write(for_reset, dx_r);
    });
  }

  /// Plane `seen` holds the gradient of `r * u`, and leaves with that part of the gradient of `u`.
  HWY_INLINE void through_early_reset(const Block& block, int64_t time, int64_t row) const {
    const std::vector<BufferView>& in = step_.inputs;
    const float* r = gate_of(row_of(block, in[gates], time, row, 3), cell_.reset_block());
    const float *p = row_of(block, in[previous], time, row), *m = row_of(block, in[mask], time, row);
    float *dx_r = gate_of(row_of(block, step_.outputs[0], time, row, 3), cell_.reset_block()),
          *du = plane(block, seen, row), *dr = plane(block, reset, row);
    for_units([&](auto read, auto write) {
      const Vector for_reset = deactivate(cell_.reset, read(r), read(du) * read(p) * read(m, 1));
      write(for_reset, dr);
      write(for_reset, dx_r);
      write(read(du) * read(r), du);
    });
  }
};

std::unique_ptr<Task> make_vector_gru(const CallStep& step, int threads) {
  if (step.op->name == "gru_loop") return std::make_unique<GruForwardTask>(step, threads);
  return std::make_unique<GruBackwardTask>(step, threads);
}

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::detail::cpu {

std::unique_ptr<Task> make_gru_task(const CallStep& step, int threads) {
  return PLAIT_SIMD_CHOICE(make_vector_gru)(step, threads);
}

}  // namespace plait::detail::cpu
#endif
