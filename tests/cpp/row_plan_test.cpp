#include "device/row_plan.hpp"

#include <array>
#include <limits>
#include <vector>

#include "support.hpp"

namespace warpsmith {
namespace {

Frame frame_of(Index width, DType dtype = DType::kBFloat16) {
  return Frame::of_dense({.count = 2, .width = width, .dtype = dtype});
}

// The kinds of op: norm forward and backward with their fewest and most inputs, and the loss's three passes.
constexpr auto kKinds = std::to_array<RowWork>(
    {{.packet_bytes = 16},
     {.packet_bytes = 48},
     {.packet_bytes = 32, .sums_columns = true},
     {.packet_bytes = 80, .sums_columns = true},
     {.packet_bytes = 32, .thread_columns = 32, .sums_columns = true, .spare_packets = 8, .weight_bytes = 32},
     {.column_inputs = 2},
     {.resident_threads = 1024, .column_inputs = 0},
     {.resident_threads = 1024},
     {.thread_columns = 80, .writes_rows = false},
     {.resident_threads = 1024, .reduces = false}});

// What the kernels take for granted.
testing::AssertionResult is_sound(const DeviceInfo& device, const RowWork& work, const RowPlan& plan) {
  const Index rounds =
      ceil_div(plan.block_packets - (plan.block_rows == 1 ? work.spare_packets : 0), plan.row_threads);
  const bool keeps_columns = plan.resident || work.sums_columns;
  const auto rules = std::to_array<std::pair<const char*, bool>>({
      {"whole warps", plan.block_threads() % kWarpSize == 0 && plan.block_threads() <= kRowBlockThreads},
      {"a grid that can launch", plan.clusters * plan.cluster_size <= std::numeric_limits<int>::max()},
      {"a first row for each block", plan.clusters == 0 || plan.walk(plan.clusters - 1).first < work.rows},
      {"blocks if there are rows", (plan.clusters > 0) == (work.rows > 0)},
      {"every packet covered", plan.block_packets * plan.cluster_size >= work.frame.packets()},
      {"one row in a cluster", plan.cluster_size == 1 || plan.block_rows == 1},
      {"a cluster that fits", !work.reduces || device.resident_clusters(plan.cluster_size) > 0},
      {"one phase a group",
       !keeps_columns || plan.row_step >= work.rows || plan.row_step % work.frame.period() == 0},
      {"one owner of streamed sums", plan.resident || !work.sums_columns || plan.block_rows == 1},
      {"columns that fit in registers", !plan.resident || rounds * work.frame.lanes <= work.thread_columns},
      {"a slot for each packet", !plan.resident || plan.stage_slots >= plan.block_packets * plan.block_rows},
      {"slots for whole warps", plan.stage_slots % kWarpSize == 0},
      {"room for the stages and the weights",
       plan.shared_bytes == plan.stage_slots * ((plan.stages * work.packet_bytes) + work.weight_bytes)},
      {"shared memory that fits", plan.shared_bytes + kReductionSharedBytes + 1024 <= device.shared_bytes_per_sm},
  });
  for (const auto& [rule, holds] : rules) {
    if (holds) continue;
    return testing::AssertionFailure() << "expected " << rule << ": " << work.rows << " x " << work.frame.width
                                       << ", " << work.packet_bytes << " bytes, " << device.sm_count << " SMs";
  }
  return testing::AssertionSuccess();
}

std::vector<Frame> frames() {
  std::vector<Frame> all;
  for (Index size = 1; size <= Index{1} << 33; size *= 2) {
    for (const Index width : {size - 1, size, size + 1, size + 2, size * 5 / 4, (size * 5 / 4) + 1}) {
      all.insert(all.end(), {frame_of(width), frame_of(width, DType::kFloat32)});
    }
  }
  return all;
}

TEST(RowPlan, IsSoundOnEveryCardAndShape) {
  std::vector<DeviceInfo> cards = other_cards();
  cards.insert(cards.end(), {card(90), card(90, 114), card(90, 7), card(90, 1)});
  for (const DeviceInfo& device : cards) {
    for (RowWork work : kKinds) {
      for (const Frame& frame : frames()) {
        for (const Index rows : {Index{0}, Index{1}, Index{9}, Index{1031}, Index{1} << 36}) {
          work.rows = rows;
          work.frame = frame;
          ASSERT_TRUE(is_sound(device, work, plan_rows(device, work, kMaxClusterSize)));
        }
      }
    }
  }
}

// How many rows each cluster takes. Every row must be taken once, and those of a group must have one phase.
std::vector<Index> checked_loads(const RowWork& work, const RowPlan& plan) {
  std::vector<int> visits(work.rows);
  std::vector<Index> loads(plan.clusters);
  for (Index cluster = 0; cluster < plan.clusters; ++cluster) {
    const RowWalk walk = plan.walk(cluster);
    for (Index first = walk.first; first < walk.first + plan.block_rows; ++first) {
      for (Index row = first; row < work.rows; row += walk.step) {
        EXPECT_EQ(work.frame.phase(row), work.frame.phase(first));
        ++visits[row];
        ++loads[cluster];
      }
    }
  }
  EXPECT_THAT(visits, testing::Each(1));
  EXPECT_THAT(loads, testing::Each(testing::Gt(0)));
  return loads;
}

TEST(RowPlan, WalksEveryRowOnce) {
  for (const int sm_count : {1, 3, 5, 7, 13, 114, 132}) {
    for (const Index width : {129, 1023, 4099, 16383, 16386, 32769, 65535, 131073, 262143, 262144, 400003}) {
      for (const Index rows : {1, 8, 9, 55, 56, 57, 301, 9001}) {
        SCOPED_TRACE(testing::Message() << rows << " x " << width << ", " << sm_count << " SMs");
        const RowWork work{.rows = rows, .frame = frame_of(width), .packet_bytes = 32, .sums_columns = true};
        checked_loads(work, plan_rows(card(90, sm_count), work, kMaxClusterSize));
      }
    }
  }
}

TEST(RowPlan, ASecondWaveSharesThePhaseThatTheFirstLeaves) {
  const RowWork work{.rows = 560, .frame = frame_of(262143), .packet_bytes = 32, .sums_columns = true};
  std::vector<Index> expected(7, 70);  // The card holds seven clusters, and the rows have eight phases.
  expected.resize(14, 10);
  EXPECT_EQ(checked_loads(work, plan_rows(card(90), work, kMaxClusterSize)), expected);
}

TEST(RowPlan, GoesFromManyRowsInABlockToOneAcrossACluster) {
  EXPECT_EQ(plan_rows(card(90), {4096, frame_of(128)}, kMaxClusterSize).block_rows, 64);
  const RowPlan wide = plan_rows(card(90), {4096, frame_of(262143)}, kMaxClusterSize);
  EXPECT_TRUE(wide.resident);
  EXPECT_EQ(wide.cluster_size, 16);
  const RowPlan portable = plan_rows(card(90), {4096, frame_of(262143)}, 1);
  EXPECT_FALSE(portable.resident);
  EXPECT_EQ(portable.cluster_size, 1);
}

TEST(Frame, PacketsCoverEveryPhaseAndNoMore) {
  for (Index width = 1; width < 1100; ++width) {
    const Frame frame = frame_of(width);
    Index most = 0;
    for (int row = 0; row < frame.period(); ++row) {
      ASSERT_EQ(frame.phase(row), row * width % frame.alignment);
      ASSERT_EQ(frame.phase(row + frame.period()), frame.phase(row));
      most = std::max(most, ceil_div(width + frame.phase(row), frame.lanes));
    }
    ASSERT_EQ(frame.packets(), most) << width;
  }
}

TEST(Frame, PlainRowsArePaddedInEveryInput) {
  const Rows dense{.count = 40, .width = 3, .row_stride = 3, .dtype = DType::kBFloat16};
  const auto plain_beside = [&](const Rows& other) {
    const Frame frame = Frame::of(dense);
    const RowRange plain = plain_rows(std::array{frame.frame(dense), frame.frame(other)});
    return std::max<Index>(plain.end - plain.first, 0);
  };
  const auto changed = [&](Index row_stride, Index run_length = 0, Index run_stride = 0) {
    Rows rows = dense;
    rows.row_stride = row_stride;
    rows.run_length = run_length;
    rows.run_stride = run_stride;
    return rows;
  };
  EXPECT_EQ(plain_beside(dense), 34);              // A packet spans three rows.
  EXPECT_EQ(plain_beside(changed(11)), 34);        // The same phases.
  EXPECT_EQ(plain_beside(changed(4)), 0);          // Other phases.
  EXPECT_EQ(plain_beside(changed(3, 10, 38)), 0);  // The same phases, in runs.
}

TEST(Frame, WholePacketsNeverReachOutsideTheTensor) {
  for (Index width = 1; width < 300; ++width) {
    const Rows rows{.count = 40, .width = width, .row_stride = width, .dtype = DType::kBFloat16};
    const Frame frame = Frame::of(rows);
    const FramedRows framed = frame.frame(rows);
    ASSERT_TRUE(framed.aligned);
    ASSERT_LT(framed.padded.first, framed.padded.end);
    for (Index row = framed.padded.first; row < framed.padded.end; ++row) {
      const Index first = (row * width) - frame.phase(row);
      ASSERT_GE(first, 0);
      ASSERT_LE(first + round_up(width + frame.phase(row), frame.lanes), rows.count * width);
    }
  }
}

}  // namespace
}  // namespace warpsmith
