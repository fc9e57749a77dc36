// Finds where a row's entries, from the best one down, reach a count or a mass.
//
// The team keeps a *window*: some consecutive entries, sorted in a list. Usually all entries above
// the floor fit in it. Otherwise histograms narrow the range down to where the goal is reached.
#pragma once

#include "core/topk/ranked_row.h"

namespace softfuse {

inline constexpr int kWindowLength = 1024;

// Of some entries. As a goal, reaching either number is enough.
struct Tally {
  static constexpr std::uint32_t kAnyCount = ~std::uint32_t{0};
  static constexpr Mass kAnyMass = ~Mass{0};

  Mass mass;
  std::uint32_t count;

  [[nodiscard]] SOFTFUSE_INLINE bool reaches(Tally goal) const {
    return count >= goal.count || mass >= goal.mass;
  }
  SOFTFUSE_INLINE friend Tally operator+(Tally a, Tally b) {
    return {a.mass + b.mass, a.count + b.count};
  }
};

// The entries from `floor` up.
template <class Item>
struct Prefix {
  Item floor;
  Tally tally;
};

// Without `kWeighs` it only counts, and so takes rows that have no weights.
template <class Team, bool kWeighs>
class Selection {
 public:
  using Item = typename RankedRow<Team>::Item;

  SOFTFUSE_EITHER_SIDE
  SOFTFUSE_INLINE explicit Selection(const RankedRow<Team>& row) : row_(row), ceiling_(row.top()) {}

  // Where to look first: an entry that the best of `k` chunks reach, and of few more. If there are
  // not so many chunks, that of all, unless the team has a better guess.
  SOFTFUSE_EITHER_SIDE
  SOFTFUSE_INLINE void expect(int64_t k) {
    if constexpr (requires { row_.team().guess_for(k); }) {
      guess_ = row_.team().guess_for(k);
      if (guess_ > 0) return;
    }
    const auto floor_of_best = [&](int chunk) {
      return row_.ceiling_of(chunk) - (kRankedChunk - 1);
    };
    Item inverse = 0;
    row_.for_each_own_chunk([&](int chunk) { inverse = larger(inverse, ~floor_of_best(chunk)); });
    guess_ = ~row_.team().max(inverse);
    const int64_t slack = k / 4 + 4;
    Item high = ceiling_;
    SOFTFUSE_ROLLED
    for (int reaching = row_.chunks(); reaching - slack > k && guess_ < high;) {
      const Item middle = high - (high - guess_) / 2;
      int own = 0;
      row_.for_each_own_chunk([&](int chunk) { own += floor_of_best(chunk) >= middle ? 1 : 0; });
      if (const int count = row_.team().sum(own); count >= k) {
        guess_ = middle;
        reaching = count;
      } else {
        high = middle - 1;
      }
    }
  }

  // The shortest prefix that reaches the goal; or else all entries from `floor` up. A later call's
  // floor is no lower, and its goal lies above that.
  SOFTFUSE_EITHER_SIDE
  [[nodiscard]] SOFTFUSE_INLINE Prefix<Item> reach(Tally goal, Item floor) {
    if (!has_window_ || above_.reaches(goal)) move_window(goal, floor);
    const Tally all = above_ + sums_.total();
    if (!all.reaches(goal)) return {floor, all};
    const auto place = sums_.find([&](int i) { return tally_of(memory_->window[i]); },
                                  [&](Tally sum) { return (above_ + sum).reaches(goal); });
    return {memory_->window[place.index], above_ + place.after};
  }

  // The next `count` entries, at most kWindowLength.
  SOFTFUSE_EITHER_SIDE
  [[nodiscard]] SOFTFUSE_INLINE const Item* take(int count) {
    Item floor = 0;
    SOFTFUSE_ROLLED
    for (bool is_whole = false; !is_whole; is_whole = above_.count == 0) {
      has_window_ = false;
      floor = reach({Tally::kAnyMass, static_cast<std::uint32_t>(count)}, floor).floor;
    }
    ceiling_ = floor - 1;
    return memory_->window;
  }

 private:
  static constexpr int kLittleRoom = kWindowLength / 8;
  static constexpr int kBucketBits = Team::kLongestRow > kLittleRoom ? 10 : 0;
  static constexpr int kBuckets = 1 << kBucketBits;

  struct Memory {
    alignas(16) Item window[smaller<int64_t>(kWindowLength, Team::kLongestRow)];
    Mass masses[kWeighs ? kBuckets : 1];
    std::uint32_t counts[kBuckets];
    std::uint32_t size;
  };

  [[nodiscard]] SOFTFUSE_INLINE Tally tally_of(Item item) const {
    return {kWeighs ? row_.mass_of(row_.weight_of(item)) : 0, 1};
  }

  SOFTFUSE_EITHER_SIDE
  SOFTFUSE_INLINE void move_window(Tally goal, Item floor) {
    // A short row is quicker to read again than to sort.
    constexpr int kManyChunks = 32;
    const bool wants_room = goal.count > kLittleRoom / 2 && goal.count <= kWindowLength;
    const int room = row_.chunks() >= kManyChunks || wants_room ? kWindowLength : kLittleRoom;
    Team& team = row_.team();
    Item low = guess_ <= ceiling_ ? larger(floor, guess_) : floor;
    Item high = ceiling_;
    above_ = {};
    SOFTFUSE_ROLLED
    while (true) {
      const int shift = larger(width_of(high - low) - kBucketBits, 0);
      const int size = survey(low, high, shift, room);
      has_window_ = size <= room;
      if (has_window_) team.sort(memory_->window, size);
      const auto tally_at = [&](int i) {
        if (has_window_) return tally_of(memory_->window[i]);
        return Tally{kWeighs ? memory_->masses[i] : 0, memory_->counts[i]};
      };
      sums_.add_up(team, has_window_ ? size : kBuckets, tally_at);
      if (!(above_ + sums_.total()).reaches(goal) && low > floor) {
        low = guess_ = floor;
        continue;
      }
      if (has_window_ || !(above_ + sums_.total()).reaches(goal)) return;
      const auto bucket =
          sums_.find(tally_at, [&](Tally sum) { return (above_ + sum).reaches(goal); });
      const Item start = high - (static_cast<Item>(bucket.index) << shift);
      low = start - smaller(start - low, (Item{1} << shift) - 1);
      // If the buckets before it fit too, they save later calls from moving the window.
      if (bucket.after.count > static_cast<std::uint32_t>(room)) {
        high = start;
        above_ = above_ + bucket.before;
      }
    }
  }

  // Puts the entries from `low` to `high` into the window if there is `room`, and otherwise into
  // the histogram. Returns their number, or more than fit.
  SOFTFUSE_EITHER_SIDE
  SOFTFUSE_INLINE int survey(Item low, Item high, int shift, int room) {
    Team& team = row_.team();
    const auto count_in = [&](Item item) {
      const auto bucket = static_cast<int>((high - item) >> shift);
      team.add(memory_->counts[bucket], 1U);
      if constexpr (kWeighs) team.add(memory_->masses[bucket], tally_of(item).mass);
    };
    team.sync();
    SOFTFUSE_ROLLED
    for (int i = team.rank(); i < kBuckets && row_.length() > room; i += team.size()) {
      memory_->counts[i] = 0;
      if constexpr (kWeighs) memory_->masses[i] = 0;
    }
    if (team.rank() == 0) memory_->size = 0;
    team.sync();
    int place = 0;
    row_.for_each_part_from(low, [&](const auto& part) {
      part.for_each_from(low, [&](Item item) {
        if (item > high) return;
        if (place < room) place = static_cast<int>(team.add(memory_->size, 1U));
        if (place < room) {
          memory_->window[place] = item;
        } else {
          count_in(item);
        }
      });
    });
    team.sync();
    const auto size = static_cast<int>(memory_->size);
    if (size <= room) return size;
    SOFTFUSE_ROLLED
    for (int i = team.rank(); i < room; i += team.size()) count_in(memory_->window[i]);
    team.sync();
    return size;
  }

  const RankedRow<Team>& row_;
  typename Team::template Shared<Memory> memory_;
  RunningSum<Team, Tally> sums_;  // Of the window, or of the histogram.
  Item ceiling_;
  Item guess_ = 0;
  Tally above_{};  // The window.
  bool has_window_ = false;
};

// Writes the best k entries, with the probabilities that they have after any cut.
struct HeadStep : RankedProblem {
  static constexpr bool kReadsChunks = true;

  SOFTFUSE_EITHER_SIDE
  template <class Team>
  SOFTFUSE_INLINE void solve(Team& team) const {
    const RankedRow<Team> row(*this, team);
    auto cut = row.cut(*this);
    Selection<Team, false> selection(row);
    selection.expect(k);
    SOFTFUSE_ROLLED
    for (int64_t done = 0; done < k; done += kWindowLength) {
      const auto count = static_cast<int>(smaller<int64_t>(k - done, kWindowLength));
      const auto* items = selection.take(count);
      if (renormalize && cut.sum > 0) {  // Then one window has all.
        typename RankedRow<Team>::Total own = 0;
        SOFTFUSE_ROLLED
        for (int i = team.rank(); i < count; i += team.size())
          own += row.total_of(row.weight_of(items[i]));
        cut.sum = row.weight_in(team.sum(own));
      }
      const Normaliser<double> normaliser = normaliser_for(*this, cut.sum);
      SOFTFUSE_ROLLED
      for (int i = team.rank(); i < count; i += team.size()) {
        const double log_weight =
            items[i] < cut.floor ? -kInfinity<double> : row.weigher().log_of(value_of(items[i]));
        write(team.row(), done + i, log_weight, place_of(items[i]), normaliser);
      }
    }
  }
};

}  // namespace softfuse
