#pragma once

#include <cstdint>

#include "plait/event.hpp"
#include "plait/ops/search.hpp"
#include "plait/tensor.hpp"

// Work that is spread over the processes that `mpirun` starts, its ranks. A process that was started alone is
// the only rank. Data moves through MPI on the CPU and NCCL on a GPU, and both are loaded on first use.
//
// Every rank must run the same collectives in the same order, on equal types and shapes. Otherwise the run
// fails on all of them. Gradients are those of the sum of all ranks' losses.
namespace plait::distributed {

/// From 0 to `rank_count() - 1`.
int rank();
int rank_count();
/// The position among the ranks on this machine, for choosing a GPU.
int local_rank();
/// Returns once every rank has called it.
void barrier();
/// How long this rank waits for the others before a run fails; 300 seconds at first. No collective works
/// after that has happened.
void set_timeout(Seconds timeout);

/// Combines the ranks' tensors element by element, and gives every rank the result.
Tensor all_reduce(const Tensor& x, Reduction reduction = Reduction::sum, Site = {});
/// The ranks' tensors, joined along `axis` in the order of the ranks.
Tensor all_gather(const Tensor& x, std::int64_t axis = 0, Site = {});
/// The sum of the ranks' tensors, cut along `axis` into equal parts, of which each rank gets its own.
Tensor reduce_scatter(const Tensor& x, std::int64_t axis = 0, Site = {});
/// The tensor of rank `root`.
Tensor broadcast(const Tensor& x, int root = 0, Site = {});

struct TopKOptions {
  std::int64_t axis = -1;
  bool largest = true;
};

/// What `plait::top_k` would give for the ranks' tensors joined along `axis`, ties included. Their lengths
/// along it may differ, and only `k` candidates a row leave each rank.
ValuesAndIndices top_k(const Tensor& x, std::int64_t k, const TopKOptions& options = {}, Site = {});
/// `top_k` with `largest = false`.
ValuesAndIndices bottom_k(const Tensor& x, std::int64_t k, const TopKOptions& options = {}, Site = {});

}  // namespace plait::distributed
