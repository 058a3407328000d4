// The routines of CUDAMatrix.
#include "routines/routine_list.hpp"

#include "routines/capsules.h"
#include "routines/housekeeping.h"
#include "routines/indexing.h"
#include "routines/lines.h"
#include "routines/lstm.h"
#include "routines/patches.h"
#include "routines/sampling.h"
#include "routines/softmax.h"

#include "matrix/matrix.hpp"

namespace {

void softmax_loop(const Call& call) {
  const auto run = [&](Reusable x, float* out, routines::SampleLayout layout) {
    cpu::softmax(x, out, call.columns, layout.classes, layout.class_stride != 1);
  };
  unpack(Types<Reusable, float*, routines::SampleLayout>(), call.words, run);
}

// The compiler cannot vectorize the softmax routine, so the CPU has a loop of its own for it.
[[maybe_unused]] const bool softmax_is_replaced = (cpu::listed_routines().at("softmax").loop = softmax_loop, true);

}  // namespace
