// Keeps OpenMP's threads in one parallel region for a whole sequence of loops.
//
// A region of its own would end each loop in a barrier, which waits even for a thread that has no core to run on. Here
// the leader offers each worker one split of a loop, and takes back the offers that are still open when it is done.
#pragma once
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

class ThreadTeam {
 public:
  // Calls lead(context) on this thread. The loops that it runs share a team of `size` threads. It must not throw.
  static void run([[maybe_unused]] int size, void (*lead)(void*), void* context) {
#ifdef _OPENMP
    if (size > 1) {
      ThreadTeam team(size);
#pragma omp parallel num_threads(size)
      if (const int number = omp_get_thread_num()) team.work(team.slots[number]);
      else team.lead(lead, context);
      return;
    }
#endif
    lead(context);
  }

  // Calls body(split) for each split below `splits`, unless this thread has no such team. The body must not throw.
  template <class Body> static bool try_to_share(int splits, const Body& body) {
    ThreadTeam* const team = current;
    if (!team || splits > int(team->slots.size())) return false;
    current = nullptr;  // A loop inside the body cannot use the team.
    team->share(splits, [](const void* erased, int split) { (*static_cast<const Body*>(erased))(split); }, &body);
    current = team;
    return true;
  }

 private:
  enum State { IDLE, OFFERED, TAKEN, DISMISSED };
  using Call = void (*)(const void* body, int split);

  struct alignas(128) Slot {
    std::atomic<State> state{IDLE};
    Call call;
    const void* body;
  };

  static constexpr int SPINS_BEFORE_YIELDING = 100;
  // A worker that has no offer for this long sleeps between looks, as the leader may be waiting for the GIL.
  static constexpr std::chrono::microseconds PATIENCE{2000}, NAP{50};
  static inline thread_local ThreadTeam* current = nullptr;
  std::vector<Slot> slots;

  explicit ThreadTeam(int size) : slots(size) {}

  template <class Condition> static void wait_until(const Condition& condition) {
    for (int spins = 0; !condition();) {
      if (spins < SPINS_BEFORE_YIELDING) ++spins;
      else std::this_thread::yield();
#ifdef __SSE2__
      _mm_pause();
#endif
    }
  }

  void lead(void (*body)(void*), void* context) {
    const auto dismiss = [&] {
      current = nullptr;
      for (Slot& slot : slots) slot.state = DISMISSED;
    };
    current = this;
    try {
      body(context);
    } catch (...) {
      // Python ends a daemon thread at exit by unwinding its stack. Unwinding a parallel region would abort.
      dismiss();
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    }
    dismiss();
  }

  void run_if_offered(Slot& slot) {
    if (State offered = OFFERED; slot.state != OFFERED || !slot.state.compare_exchange_strong(offered, TAKEN)) return;
    slot.call(slot.body, int(&slot - slots.data()));
    slot.state.store(IDLE, std::memory_order_release);
  }

  void work(Slot& slot) {
    while (slot.state != DISMISSED) {
      const auto is_called = [&] { return slot.state == OFFERED || slot.state == DISMISSED; };
      const auto deadline = std::chrono::steady_clock::now() + PATIENCE;
      wait_until([&] { return is_called() || std::chrono::steady_clock::now() > deadline; });
      while (!is_called()) std::this_thread::sleep_for(NAP);
      run_if_offered(slot);
    }
  }

  void share(int splits, Call call, const void* body) {
    for (int split = 1; split < splits; ++split) {
      slots[split].call = call, slots[split].body = body;
      slots[split].state.store(OFFERED, std::memory_order_release);
    }
    call(body, 0);
    for (int split = 1; split < splits; ++split) run_if_offered(slots[split]);
    for (int split = 1; split < splits; ++split) wait_until([&] { return slots[split].state == IDLE; });
  }
};
