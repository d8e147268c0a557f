// Runs one kernel launch with a host thread for each CUDA thread, one block after another.
// Buffers have their exact sizes, and unwritten memory holds NaN, so sanitizers see every slip.
#include "block.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#include "launch.h"

namespace block {
namespace {

struct Copy {
  void* to;
  const void* from;
  int valid, bytes;
};

constexpr unsigned kMostThreads = 1024;

char* shared;
pthread_barrier_t whole_block, teams[33][kMostThreads];
// Two sets, so that a fast thread's next message cannot overwrite one still being read.
Message messages[2][kMostThreads];

thread_local unsigned thread, current_block, exchanges;
thread_local std::deque<std::vector<Copy>> groups(1);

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

void RunThread(const Launch& launch, const int64_t* arguments, unsigned index) {
  thread = index;
  for (current_block = 0; current_block < launch.blocks; ++current_block) {
    run_kernel(arguments);
    for (auto& group : groups) Require(group.empty(), "a copy was never awaited");
    synchronize_block();
    if (index == 0) std::memset(shared, 0xff, launch.shared_bytes);
    synchronize_block();
  }
}

}  // namespace

unsigned thread_index() { return thread; }
unsigned block_index() { return current_block; }
char* shared_memory() { return shared; }
void synchronize_block() { pthread_barrier_wait(&whole_block); }

void start_copy(void* to, const void* from, int valid, int bytes) {
  Require(
      (reinterpret_cast<size_t>(to) | (valid ? reinterpret_cast<size_t>(from) : 0)) % bytes == 0,
      "a misaligned cp.async");
  Require(valid >= 0 && valid <= bytes, "a cp.async of a bad size");
  // The hardware may also land it at once.
  std::memset(to, 0xff, bytes);
  groups.back().push_back({to, from, valid, bytes});
}

void commit_copies() { groups.emplace_back(); }

void finish_copies(unsigned pending) {
  for (; groups.size() > pending + 1; groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      // Like compute-sanitizer, count a partial copy as a read of the whole chunk.
      if (copy.valid) std::memcpy(copy.to, copy.from, copy.bytes);
      std::memset(static_cast<char*>(copy.to) + copy.valid, 0, copy.bytes - copy.valid);
    }
  }
}

const Message* exchange(Message message, unsigned lanes) {
  Message* set = messages[exchanges++ % 2];
  set[thread] = message;
  pthread_barrier_wait(&teams[lanes][thread / lanes]);
  return set + thread / lanes * lanes;
}

}  // namespace block

int main() {
  using namespace block;
  auto read = [](void* to, size_t bytes) {
    Require(std::fread(to, 1, bytes, stdin) == bytes, "a short launch file");
  };
  Launch launch;
  read(&launch, sizeof launch);
  std::vector<int64_t> arguments(launch.words());
  read(arguments.data(), arguments.size() * sizeof(int64_t));

  // As in a view that starts one element into its array.
  bool misalign = std::getenv("EMULATION_MISALIGNS");
  for (int buffer = 0; buffer < launch.buffers; ++buffer) {
    size_t offset = misalign ? launch.item_size[buffer] : 0;
    size_t bytes = launch.bytes(arguments.data(), buffer);
    char* data = Allocate(offset + bytes) + offset;
    arguments[launch.pointer_word(buffer)] = reinterpret_cast<int64_t>(data);
    if (buffer < launch.inputs()) read(data, bytes);
  }

  shared = Allocate(launch.shared_bytes);
  pthread_barrier_init(&whole_block, nullptr, launch.threads);
  for (unsigned lanes = 2; lanes <= 32; lanes *= 2) {
    for (unsigned team = 0; team < launch.threads / lanes; ++team) {
      pthread_barrier_init(&teams[lanes][team], nullptr, lanes);
    }
  }
  std::vector<std::thread> threads;
  for (unsigned index = 0; index < launch.threads; ++index) {
    threads.emplace_back(RunThread, launch, arguments.data(), index);
  }
  for (std::thread& each : threads) each.join();
  for (int buffer = launch.inputs(); buffer < launch.buffers; ++buffer) {
    auto* data = reinterpret_cast<char*>(arguments[launch.pointer_word(buffer)]);
    size_t bytes = launch.bytes(arguments.data(), buffer);
    Require(std::fwrite(data, 1, bytes, stdout) == bytes, "cannot write a result");
  }
}
