#pragma once

#include <memory>
#include <mutex>
#include <vector>

namespace plait::detail {

/// Things that runs borrow. The one returned last is lent first, so a lone caller always gets the same one.
template <class Item>
class Pool {
 public:
  class Loan {
   public:
    explicit Loan(Pool& pool) : pool_(pool), item_(pool.take()) {}
    ~Loan() { pool_.give_back(std::move(item_)); }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;

    Item& operator*() const { return *item_; }

   private:
    Pool& pool_;
    std::unique_ptr<Item> item_;
  };

 private:
  std::unique_ptr<Item> take() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) {
      idle_.reserve(++made_);  // So that giving back cannot fail.
      return std::make_unique<Item>();
    }
    std::unique_ptr<Item> item = std::move(idle_.back());
    idle_.pop_back();
    return item;
  }

  void give_back(std::unique_ptr<Item> item) noexcept {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(item));
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<Item>> idle_;
  std::size_t made_ = 0;
};

}  // namespace plait::detail
