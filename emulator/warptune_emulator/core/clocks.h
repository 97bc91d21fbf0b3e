// Vector clocks: what each thread knows to have happened.
//
// An agent is anything that makes accesses: a thread, its cp.async groups, its bulk stores, a
// warp's wgmma groups, or the copies that an mbarrier tracks. Threads that have just synchronised
// know the same, so they share one immutable vector and keep only their own agents' clocks apart.
#pragma once
#include <algorithm>
#include <memory>
#include <vector>

#include "program.h"

struct Stamp {
  u32 agent, clock;
};

struct Clocks {
  std::vector<u32> seen;
  std::vector<u32> fenced;  // also behind a proxy fence, so wgmma and TMA may read it

  explicit Clocks(size_t agents) : seen(agents), fenced(agents) {}

  void join(const Clocks& other) {
    for (size_t i = 0; i < seen.size(); ++i) {
      seen[i] = std::max(seen[i], other.seen[i]);
      fenced[i] = std::max(fenced[i], other.fenced[i]);
    }
  }
};

using SharedClocks = std::shared_ptr<const Clocks>;

enum Own { SELF, COPIES, STORES, WGMMAS, OWN_AGENTS };

struct Knowledge {
  SharedClocks common;
  u32 agent[OWN_AGENTS], seen[OWN_AGENTS], fenced[OWN_AGENTS];

  bool sees(Stamp event) const { return covers(common->seen, seen, event); }
  bool has_fenced(Stamp event) const { return covers(common->fenced, fenced, event); }

 private:
  bool covers(const std::vector<u32>& shared, const u32* own, Stamp event) const {
    if (shared[event.agent] >= event.clock) return true;
    for (int i = 0; i < OWN_AGENTS; ++i)
      if (agent[i] == event.agent) return own[i] >= event.clock;
    return false;
  }
};

// Gathers what the threads that arrive somewhere know.
class Meeting {
 public:
  void arrive(Knowledge& thread) {
    if (!gathered_)
      gathered_ = std::make_shared<Clocks>(*thread.common);
    else if (thread.common != latest_)
      gathered_->join(*thread.common);
    latest_ = thread.common;
    for (int i = 0; i < OWN_AGENTS; ++i) {
      note({thread.agent[i], thread.seen[i]});
      u32& fenced = gathered_->fenced[thread.agent[i]];
      fenced = std::max(fenced, thread.fenced[i]);
    }
    ++thread.seen[SELF];
  }

  void note(Stamp event) {
    gathered_->seen[event.agent] = std::max(gathered_->seen[event.agent], event.clock);
  }

  SharedClocks close() {
    latest_ = nullptr;
    return std::move(gathered_);
  }

 private:
  std::shared_ptr<Clocks> gathered_;
  SharedClocks latest_;
};

// Derives one vector from two. Neighbouring threads ask the same, so it remembers its last answer.
class Derivation {
 public:
  template <class Change>
  SharedClocks operator()(const SharedClocks& base, const SharedClocks& other, Change change) {
    if (base != base_ || other != other_) {
      auto made = std::make_shared<Clocks>(*base);
      change(*made);
      base_ = base, other_ = other, result_ = made;
    }
    return result_;
  }

 private:
  SharedClocks base_, other_, result_;
};
