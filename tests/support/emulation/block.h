// What a CUDA thread sees of its block. No standard header, so that each kernel compiles quickly.
#pragma once

namespace block {

struct Message {
  unsigned long long word[6];
};

struct Factor {
  unsigned long long descriptor;
  bool transposed;
};

enum Type { F16, BF16, I8, U8 };

struct Wgmma {
  void* sums;
  int columns;
  Type type;
  bool adds;
  Factor a, b;
  unsigned rows[2][8];  // The thread's two of A, if that has no descriptor.
};

unsigned thread_index();
unsigned block_index();
char* shared_memory();
void synchronize_block();
bool synchronize_block_or(bool it_is);
void synchronize_warp();

// Copies land only when they are awaited, as late as the hardware may leave them.
void start_copy(void* to, const void* from, int valid, int bytes);
void commit_copies();
void finish_copies(unsigned pending);

// Sums change only when they are awaited. The factors are read both at the start and then.
void publish_copies();
void start_wgmma(const Wgmma& wgmma);
void commit_wgmmas();
void finish_wgmmas(unsigned pending);

// Returns the messages of this thread's aligned team of `lanes` threads.
const Message* exchange(Message message, unsigned lanes);

}  // namespace block
