// Runs one kernel launch with a fiber for each CUDA thread, one block after another.
// Buffers have their exact sizes, and unwritten memory holds NaN, so sanitizers see every slip.
// They see only this file's memcpy and memset, as it is compiled without them.
#include "block.h"

#include <dlfcn.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "launch.h"
#include "wgmma_product.h"

// Null without TSan.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_release(void* address);
[[gnu::weak]] void __tsan_acquire(void* address);
}

namespace block {
namespace {

struct Copy {
  void* to;
  const void* from;
  int valid, bytes;
};

struct Thread {
  ucontext_t context;  // In which it starts.
  void* resumption[5];
  bool has_started;
  void* tsan_fiber;
  unsigned block, exchanges[33];
  std::deque<std::vector<Copy>> groups{1};
  // Each with what it adds to the sums.
  std::deque<std::vector<std::pair<Wgmma, std::vector<double>>>> wgmmas{1};
  bool has_unpublished_copies;
};

struct Barrier {
  unsigned arrived, round;
};

constexpr unsigned kMostThreads = 1024, kTsanNoSync = 1;

void (*run_kernel)(const void* arguments);
Launch launch;
std::vector<int64_t> arguments;
char* shared;

std::vector<Thread> threads;
unsigned running;
char stacks[kMostThreads][256 << 10];
// Whether any thread came to the barrier with unpublished copies, for two rounds in turn.
bool unpublished[2];
Barrier whole_block, teams[33][kMostThreads];
// Two sets for each size of team, so that a fast thread's next message cannot overwrite one still
// being read.
Message messages[33][2][kMostThreads];

void Require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::abort();
}

char* Allocate(size_t bytes) {
  void* memory;
  Require(posix_memalign(&memory, 256, bytes) == 0, "out of memory");
  return static_cast<char*>(std::memset(memory, 0xff, bytes));
}

// `swapcontext` makes a system call, and ASan would then forget the bounds of the stack's arrays.
[[gnu::noinline]] void Resume(Thread& thread) {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(thread.tsan_fiber, kTsanNoSync);
  if (thread.has_started) __builtin_longjmp(thread.resumption, 1);
  setcontext(&thread.context);
}

[[gnu::noinline]] void SwitchTo(unsigned next) {
  threads[running].has_started = true;
  if (!__builtin_setjmp(threads[running].resumption)) Resume(threads[running = next]);
}

// The rest of an aligned team runs until all of it has arrived.
void Meet(Barrier& barrier, unsigned size) {
  unsigned round = barrier.round;
  if (++barrier.arrived == size) barrier = {0, round + 1};
  while (barrier.round == round) SwitchTo(running / size * size + (running + 1) % size);
}

void RunThread() {
  for (Thread& self = threads[running]; self.block < launch.blocks; ++self.block) {
    run_kernel(arguments.data());
    for (auto& group : self.groups) Require(group.empty(), "a copy was never awaited");
    for (auto& group : self.wgmmas) Require(group.empty(), "a wgmma was never awaited");
    synchronize_block();
    if (running == 0) std::memset(shared, 0xff, launch.shared_bytes);
    synchronize_block();
  }
  if (running != 0) SwitchTo(0);
}

// The caller becomes thread 0.
void RunBlocks() {
  threads.resize(launch.threads);
  if (__tsan_get_current_fiber) threads[0].tsan_fiber = __tsan_get_current_fiber();
  for (unsigned index = 1; index < launch.threads; ++index) {
    Thread& thread = threads[index];
    if (__tsan_create_fiber) thread.tsan_fiber = __tsan_create_fiber(0);
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = stacks[index], .ss_size = sizeof stacks[index]};
    makecontext(&thread.context, RunThread, 0);
  }
  RunThread();
}

}  // namespace

unsigned thread_index() { return running; }
unsigned block_index() { return threads[running].block; }
char* shared_memory() { return shared; }

// As on a GPU, only barriers order accesses to memory. Rounds take turns at two addresses, so that
// a late thread does not seem to have waited for the next round too.
void synchronize_block() {
  static void* rounds[2];
  void* round = &rounds[whole_block.round % 2];
  bool& is_unpublished = unpublished[whole_block.round % 2];
  is_unpublished =
      (whole_block.arrived && is_unpublished) || threads[running].has_unpublished_copies;
  if (__tsan_release) __tsan_release(round);
  Meet(whole_block, launch.threads);
  if (__tsan_acquire) __tsan_acquire(round);
}

bool synchronize_block_or(bool it_is) {
  static bool votes[kMostThreads];
  votes[running] = it_is;
  synchronize_block();
  for (unsigned thread = 0; thread < launch.threads; ++thread) it_is |= votes[thread];
  synchronize_block();
  return it_is;
}

void synchronize_warp() {
  static void* rounds[kMostThreads / 32][2];
  static Barrier warps[kMostThreads / 32];
  void* round = &rounds[running / 32][warps[running / 32].round % 2];
  if (__tsan_release) __tsan_release(round);
  Meet(warps[running / 32], 32);
  if (__tsan_acquire) __tsan_acquire(round);
}

void start_copy(void* to, const void* from, int valid, int bytes) {
  Require(
      (reinterpret_cast<size_t>(to) | (valid ? reinterpret_cast<size_t>(from) : 0)) % bytes == 0,
      "a misaligned cp.async");
  Require(valid >= 0 && valid <= bytes, "a cp.async of a bad size");
  // The hardware may also land it at once.
  std::memset(to, 0xff, bytes);
  threads[running].groups.back().push_back({to, from, valid, bytes});
}

void commit_copies() { threads[running].groups.emplace_back(); }

void finish_copies(unsigned pending) {
  threads[running].has_unpublished_copies = true;
  for (auto& groups = threads[running].groups; groups.size() > pending + 1; groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      // Like compute-sanitizer, count a partial copy as a read of the whole chunk.
      if (copy.valid) std::memcpy(copy.to, copy.from, copy.bytes);
      std::memset(static_cast<char*>(copy.to) + copy.valid, 0, copy.bytes - copy.valid);
    }
  }
}

void publish_copies() { threads[running].has_unpublished_copies = false; }

void start_wgmma(const Wgmma& wgmma) {
  Require(!unpublished[(whole_block.round + 1) % 2], "a wgmma of copies that were not published");
  threads[running].wgmmas.back().emplace_back(wgmma, ThreadsProduct(wgmma, shared, running));
}

void commit_wgmmas() { threads[running].wgmmas.emplace_back(); }

void finish_wgmmas(unsigned pending) {
  for (auto& groups = threads[running].wgmmas; groups.size() > pending + 1; groups.pop_front()) {
    for (const auto& [wgmma, product] : groups.front()) {
      bool is_same = !std::memcmp(ThreadsProduct(wgmma, shared, running).data(), product.data(),
                                  product.size() * sizeof(double));
      Require(is_same, "a factor changed under a wgmma");
      AddToSums(wgmma, product);
    }
  }
}

const Message* exchange(Message message, unsigned lanes) {
  Message* set = messages[lanes][threads[running].exchanges[lanes]++ % 2];
  set[running] = message;
  Meet(teams[lanes][running / lanes], lanes);
  return set + running / lanes * lanes;
}

}  // namespace block

// Takes the library that has the kernel.
int main(int, char** words) {
  using namespace block;
  void* library = dlopen(words[1], RTLD_NOW);
  Require(library, dlerror());
  run_kernel = reinterpret_cast<decltype(run_kernel)>(dlsym(library, "run_kernel"));
  auto read = [](void* to, size_t bytes) {
    Require(std::fread(to, 1, bytes, stdin) == bytes, "a short launch file");
  };
  read(&launch, sizeof launch);
  arguments.resize(launch.words());
  read(arguments.data(), arguments.size() * sizeof(int64_t));

  // As in a view that starts one element into its array.
  bool misalign = std::getenv("EMULATION_MISALIGNS");
  std::map<int64_t, char*> inputs;  // By their addresses in the caller.
  for (int buffer = 0; buffer < launch.buffers; ++buffer) {
    int64_t& pointer = arguments[launch.pointer_word(buffer)];
    size_t offset = misalign ? launch.item_size[buffer] : 0;
    size_t bytes = launch.bytes(arguments.data(), buffer);
    char* data = Allocate(offset + bytes) + offset;
    if (buffer < launch.inputs()) {
      read(inputs[pointer] = data, bytes);
    } else if (inputs.contains(pointer)) {
      data = inputs[pointer];  // The result lies over that operand.
    }
    pointer = reinterpret_cast<int64_t>(data);
  }

  shared = Allocate(launch.shared_bytes);
  RunBlocks();
  for (int buffer = launch.inputs(); buffer < launch.buffers; ++buffer) {
    auto* data = reinterpret_cast<char*>(arguments[launch.pointer_word(buffer)]);
    size_t bytes = launch.bytes(arguments.data(), buffer);
    Require(std::fwrite(data, 1, bytes, stdout) == bytes, "cannot write a result");
  }
}
