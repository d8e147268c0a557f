// Gives each thread its role, for the whole of a kernel.

constexpr int block_threads = plan::threads + plan::consumers;

// The compiler lets the roles have different registers only if they never meet again.
template <class Body>
INLINE void in_each_role(Body body) {
  constexpr int at_start = (64 << 10) / block_threads / 8 * 8;
  constexpr int of_producer = plan::producers_split ? 88 : 56;
  constexpr int spare = (at_start - of_producer) * plan::threads;
  if constexpr (plan::consumers == 0) {
    body.template operator()<BOTH>();
  } else if (shuffle<32>(thread_index(), 0) < plan::threads) {
    give_up_registers<of_producer>();
    body.template operator()<PRODUCER>();
  } else {
    take_registers<at_start + spare / greatest(plan::consumers, 1) / 8 * 8>();
    body.template operator()<CONSUMER>();
  }
}
