// Counts sectors and bank conflicts. Lanes run one after another, so their accesses are logged and
// matched up again: the nth visit of each lane to an instruction is one request of the warp.
#pragma once
#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "program.h"

constexpr u64 NO_ACCESS = ~0ull;
using Request = std::array<u64, 32>;

inline void count_sectors(Request request, Counts& counts) {
  for (u64& address : request) address = address == NO_ACCESS ? NO_ACCESS : address / 32;
  std::sort(request.begin(), request.end());
  auto end = std::unique(request.begin(), request.end());
  counts.sectors += end - request.begin() - (end[-1] == NO_ACCESS);
}

// Wide accesses are served a part of the warp at a time, 128 bytes each.
inline void count_banks(const Request& request, int size, Counts& counts) {
  const int unit = std::max(size, 4), together = 128 / unit;
  for (int first = 0; first < 32; first += together) {
    u32 wanted[32][32];  // for each group of banks, the distinct units in it
    u8 load[32] = {};
    int worst = 0;
    for (int lane = first; lane < first + together; ++lane) {
      if (request[lane] == NO_ACCESS) continue;
      const u32 at = request[lane] >> __builtin_ctz(unit), bank = at & (together - 1);
      u32* const end = wanted[bank] + load[bank];
      if (std::find(wanted[bank], end, at) == end)
        *end = at, worst = std::max<int>(worst, ++load[bank]);
    }
    counts.shared_wavefronts += worst;
    counts.bank_conflicts += std::max(worst - 1, 0);
  }
}

class WarpTraffic {
 public:
  void log(u32 pc, bool shared, int size, int lane, u64 address) {
    if (sites_.size() <= 2 * pc + 1) sites_.resize(2 * pc + 2);
    auto& slot = sites_[2 * pc + shared];
    if (!slot) slot = std::make_unique<Site>();
    Site& site = *slot;
    if (site.requests.empty()) touched_.push_back(&site), site.size = size, site.shared = shared;
    const size_t visit = site.visits[lane]++;
    if (visit == site.requests.size()) site.requests.emplace_back().fill(NO_ACCESS);
    site.requests[visit][lane] = address;
  }

  // Call this where the lanes are in step.
  void flush(Counts& counts) {
    for (Site* site : touched_) {
      for (const Request& request : site->requests)
        site->shared ? count_banks(request, site->size, counts) : count_sectors(request, counts);
      site->requests.clear();
      site->visits.fill(0);
    }
    touched_.clear();
  }

 private:
  struct Site {
    std::vector<Request> requests;
    std::array<u32, 32> visits{};
    int size;
    bool shared;
  };
  std::vector<std::unique_ptr<Site>> sites_;
  std::vector<Site*> touched_;
};
