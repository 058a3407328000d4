// Runs the decoding stages on the host, for the CPU back end and for the tests.
#pragma once
#include <memory>

#include "jpeg/stages.h"

namespace jpeg {

// Stands in for a thread block. A stage without races gives the same result with its threads and blocks in REVERSE.
template <int THREADS, bool REVERSE> struct ThreadLoop {
  template <class Body> void each(Body body) const {
    for (int i = 0; i < THREADS; ++i) body(REVERSE ? THREADS - 1 - i : i);
  }
  template <class Body> bool any(Body body) const {
    bool result = false;
    each([&](int thread) { result |= body(thread); });
    return result;
  }
};

template <bool REVERSE = false, int NUMBER = 0> void run_on_host(int number, const Pass& pass, int width, int height) {
  if constexpr (NUMBER < STAGES) {
    if (number != NUMBER) return run_on_host<REVERSE, NUMBER + 1>(number, pass, width, height);
    using Stage = StageAt<NUMBER>;
    const std::unique_ptr<Stage> stage(new Stage);
    for (int item = 0; item < height; ++item)
      for (int i = 0; i < width; ++i)
        run_block<NUMBER>(*stage, ThreadLoop<Stage::THREADS, REVERSE>{}, pass, REVERSE ? width - 1 - i : i, item);
  }
}

template <int NUMBER = 0> int threads_of(int number) {
  if constexpr (NUMBER < STAGES) return number == NUMBER ? StageAt<NUMBER>::THREADS : threads_of<NUMBER + 1>(number);
  else return 0;
}

}  // namespace jpeg
