// Drives the thread pool and the collectives in shared memory, for ThreadSanitizer to watch.
//
// The sanitizer knows memory by its address, and sees only one process. So the ranks are threads,
// and the linker's --wrap gives them all one mapping.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/link.h"
#include "runtime/runtime.h"
#include "runtime/spin.h"
#include "runtime/task_runs.h"

namespace piton {
// The kernels are called by name here, so no table is needed.
extern const Kernels portable_kernels{}, avx2_kernels{}, avx512_kernels{}, avx512_vnni_kernels{},
    avx_vnni_kernels{}, avx512_bf16_kernels{}, amx_kernels{}, neon_kernels{}, neon_dot_kernels{},
    neon_bf16_kernels{}, neon_i8mm_kernels{};
// Only linear_all_reduce calls it, whose threads write a slot as other collectives' do.
void portable::linear(PitonRuntime&, const PitonLinear&, int64_t) { std::abort(); }
}  // namespace piton

namespace {

constexpr int64_t kRanks = 3;
void* mapping;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s is wrong\n", what);
  std::abort();
}

// Sleeps for longer than a thread spins, so that waking is tested too.
void sleep_past_spinning() { std::this_thread::sleep_for(2 * piton::kSpinTime); }

// Does what OpenMP's GOMP_parallel may do: it gives a smaller team than was asked for.
void small_team(void (*function)(void*), void* data, unsigned threads, unsigned) {
  std::vector<std::jthread> team;
  for (unsigned member = 1; member < std::min(threads, 3u); ++member)
    team.emplace_back(function, data);
  function(data);
}

void share_jobs(int threads, int64_t jobs, const std::vector<piton::Node>& nodes = {}) {
  piton::ThreadPool pool(threads, nodes);
  constexpr int64_t kMaxTasks = 256;
  std::vector<int64_t> counts(kMaxTasks), expected(kMaxTasks), by_thread(threads);
  for (int64_t job = 0; job < jobs; ++job) {
    const int64_t tasks = job * 7 % kMaxTasks;
    if (job % 500 == 0) sleep_past_spinning();
    pool.set_team(job % 10 == 9 ? small_team : nullptr);
    const auto body = [&](int64_t task, int thread) {
      counts[task] += job;
      ++by_thread[thread];
      if (task == job % kMaxTasks) std::this_thread::yield();
    };
    piton::TaskRuns runs;
    runs.add(0, 0, tasks / 8, 50);
    runs.add(1, tasks / 8, tasks, 1);
    if (job % 2) {
      pool.run(tasks, body);
    } else {
      runs.run(pool, 0, [&](int64_t, int64_t task, int thread) { body(task, thread); });
    }
    for (int64_t task = 0; task < tasks; ++task) expected[task] += job;
    require(counts == expected, "a job's result");
  }
}

class Rank {
 public:
  explicit Rank(PitonLink& link) : link_(link), runtime_("portable", 1 + link.rank) {}

  // All-gather, all-to-all, all-reduce or reduce-scatter.
  void exchange(int64_t num_tokens, int64_t width, bool scatters, bool sums) {
    const int64_t bytes = width * sizeof(float);
    std::vector<float> in(num_tokens * kRanks * width, value_of(link_.rank)), out(in.size());
    PitonExchange args{};
    args.link = &link_;
    args.in = {in.data(), kRanks * bytes, bytes};
    args.out = {out.data(), kRanks * bytes, bytes};
    args.bytes = bytes;
    args.scatters = scatters;
    args.sums = sums;
    piton::portable::exchange(runtime_, args, num_tokens);

    const float all = value_of(0) + value_of(1) + value_of(2);
    for (int64_t piece = 0; piece < num_tokens * kRanks; piece += sums ? kRanks : 1) {
      const float expected = sums ? all : value_of(piece % kRanks);
      require(std::count(&out[piece * width], &out[piece * width] + width, expected) == width,
              "an exchange");
    }
    ++calls_;
  }

  void broadcast(int64_t count) {
    const int64_t root = calls_ % kRanks;
    std::vector<float> data(count, value_of(link_.rank));
    PitonBroadcast args{};
    args.link = &link_;
    args.data = reinterpret_cast<decltype(args.data)>(data.data());
    args.bytes = count * sizeof(float);
    args.root = root;
    piton::portable::broadcast(runtime_, args, 1);
    require(std::ranges::count(data, value_of(root)) == count, "a broadcast");
    ++calls_;
  }

 private:
  float value_of(int64_t rank) const { return calls_ * kRanks + rank; }

  PitonLink& link_;
  PitonRuntime runtime_;
  int64_t calls_ = 0;
};

void make_collectives(PitonLink& link) {
  Rank rank(link);
  for (int64_t iteration = 0; iteration < 200; ++iteration) {
    if (iteration % 50 == link.rank) sleep_past_spinning();
    // The first iterations need several rounds: split by tokens, and then within a token.
    const int64_t num_tokens = iteration < 4 ? 70 : iteration < 8 ? 1 : 1 + iteration % 5;
    const int64_t width = iteration < 4 ? 4100 : iteration < 8 ? 300'001 : 97;
    rank.exchange(num_tokens, width, iteration & 1, iteration & 2);
    if (iteration % 3 == 0) rank.broadcast(width);
  }
}

void write_without_barrier(PitonLink& link) {
  link.barrier();
  *link.slot_of(0) = std::byte(link.rank);
}

void on_ranks(void (*body)(PitonLink&)) {
  const int file = memfd_create("races", 0);
  require(ftruncate(file, PitonLink::file_bytes(kRanks)) == 0, "the file");
  std::vector<std::unique_ptr<PitonLink>> links;
  for (int64_t rank = 0; rank < kRanks; ++rank) {
    const int fd = open(("/proc/self/fd/" + std::to_string(file)).c_str(), O_RDWR);
    links.push_back(std::make_unique<PitonLink>(fd, rank, kRanks));
  }
  std::vector<std::jthread> threads;
  for (const auto& link : links) threads.emplace_back(body, std::ref(*link));
}

}  // namespace

extern "C" {

void* __real_mmap(void*, size_t, int, int, int, off_t);

void* __wrap_mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) {
  return mapping = mapping ? mapping : __real_mmap(at, bytes, access, flags, file, offset);
}

int __wrap_munmap(void*, size_t) { return 0; }
}

int main(int count, char** arguments) {
  // Shows that a race between ranks would be seen.
  if (count > 1 && std::string_view(arguments[1]) == "--race") {
    on_ranks(write_without_barrier);
    return 0;
  }
  for (int threads : {1, 2, 7}) share_jobs(threads, 2000);
  share_jobs(96, 300, {{47, {}}, {1, {}}, {48, {}}});
  for (int pool = 0; pool < 100; ++pool) piton::ThreadPool(3).run(pool % 3, [](int64_t, int) {});
  on_ranks(make_collectives);
}
