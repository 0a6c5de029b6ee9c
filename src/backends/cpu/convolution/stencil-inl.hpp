// What the kernels that compute a window tap by tap share, compiled once for each instruction set.
#if defined(PLAIT_STENCIL_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_STENCIL_INL
#undef PLAIT_STENCIL_INL
#else
#define PLAIT_STENCIL_INL
#endif

#include "backends/cpu/convolution/convolution.hpp"
#include "backends/cpu/matmul/epilogue.hpp"
#include "backends/cpu/support/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace plait::detail::cpu::HWY_NAMESPACE {

using Fold = Stencil::Fold;

constexpr float neutral(Fold fold) { return fold >= Fold::maximum ? -infinity : 0; }

/// GCC otherwise loads a vector again for each use, and loads are then the limit.
HWY_INLINE Vector in_register(Vector value) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(value.raw));
#endif
  return value;
}

/// The compiler would otherwise keep each multiple of `step`, in more registers than there are.
template <class T>
HWY_INLINE T* moved(T* pointer, int64_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
  return pointer;
}

/// The compiler would fill one element at a time.
HWY_INLINE void fill(float* to, int64_t count, float value) {
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) store(splat(value), to + i);
  if (i < count) Partial(count - i).store(splat(value), to + i);
}

/// `weight` is called only if the fold has weights.
template <Fold fold, class Weight>
HWY_INLINE Vector fold_in(Vector total, Vector x, const Weight& weight) {
  if constexpr (fold == Fold::weighted) return hn::MulAdd(weight(), x, total);
  if constexpr (fold == Fold::maximum_of_numbers) return greater_or_second(x, total);
  // In this order the test for NaN does not wait for the total.
  return fold == Fold::sum ? total + x : maximum(x, total);
}

/// Of `count` steps from `start`: the first that lands within `length`, and the first after that outside.
inline std::pair<int64_t, int64_t> steps_inside(int64_t start, int64_t step, int64_t count, int64_t length) {
  const int64_t first = std::min(start < 0 ? ceil_div(-start, step) : 0, count);
  return {first, std::clamp(ceil_div(length - start, step), first, count)};
}

/// The operands, and tasks that are each a stretch of like items.
class StencilTask : public Task {
 public:
  void run(const Frame& frame) const override {
    const int64_t tasks = std::min<int64_t>(items_, threads() == 1 ? 1 : tasks_each_ * threads());
    parallel_for(frame, threads(), tasks, [&](int64_t task, int thread) {
      Epilogue::Run epilogue(*epilogue_, frame, thread_scratch(frame, thread, epilogue_scratch_));
      run_items(frame, thread, epilogue, items_ * task / tasks, items_ * (task + 1) / tasks);
    });
  }

 protected:
  StencilTask(const Stencil& stencil, ContractionStep step, int threads)
      : stencil_(stencil), step_(std::move(step)) {
    const auto inputs = static_cast<double>(stencil.images * stencil.groups * stencil.group_inputs *
                                            element_count(stencil.input));
    const auto outputs = static_cast<double>(element_count(stencil.space()));
    choose_threads(
        threads,
        (4 * inputs + outputs * static_cast<double>(stencil.group_inputs * stencil.taps() + 8)) / lanes);
  }

  /// Sets scratch aside for a tile of sums and the epilogue on it.
  void prepare_epilogue(TileShape tile, bool fuses_in_registers = false) {
    epilogue_ = std::make_unique<Epilogue>(step_.epilogue, tile, tile.columns, fuses_in_registers);
    sum_scratch_ = reserve_for_each_thread(tile.rows * tile.columns * sizeof(float));
    epilogue_scratch_ = reserve_for_each_thread(epilogue_->scratch_bytes());
    sum_stride_ = epilogue_->only_stores() ? epilogue_->result_stride() : tile.columns;
  }
  float* sums_at(const Frame& frame, int thread, const Epilogue::Index& index) const {
    return epilogue_->only_stores() ? epilogue_->result(frame, index)
                                    : thread_scratch<float>(frame, thread, sum_scratch_);
  }

  virtual void run_items(const Frame& frame, int thread, Epilogue::Run& epilogue, int64_t first,
                         int64_t end) const = 0;

  Stencil stencil_;
  ContractionStep step_;
  int64_t items_ = 0, tasks_each_ = 4, sum_stride_ = 0;

 private:
  std::unique_ptr<Epilogue> epilogue_;
  std::size_t sum_scratch_ = 0, epilogue_scratch_ = 0;
};

}  // namespace plait::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
