// Lists the stages of decoding, in the order in which they run. See plan.h.
#pragma once
#include "jpeg/huffman.h"
#include "jpeg/inverse_dct.h"
#include "jpeg/pixels.h"

namespace jpeg {

template <int NUMBER, class First, class... Rest> struct Nth : Nth<NUMBER - 1, Rest...> {};
template <class First, class... Rest> struct Nth<0, First, Rest...> {
  using Type = First;
};

// The first stage runs for several rounds. The stages from FIRST_VIEW_STAGE on work on views, and the others on images.
template <int NUMBER>
using StageAt = typename Nth<NUMBER, Synchronize, Index, InverseDct, Colors, ResizeRows, ResizeColumns>::Type;
constexpr int STAGES = 6, FIRST_VIEW_STAGE = 4;

// Runs the thread block `block` of an image or a view. The grid is as wide as the largest of those needs.
template <int NUMBER, class Group>
inline void run_block(StageAt<NUMBER>& stage, Group group, const Pass& pass, int block, int item) {
  const auto run = [&](const auto& work) {
    if (block < stage.groups(work)) stage.run(group, work, block, pass.round);
  };
  if constexpr (NUMBER < FIRST_VIEW_STAGE) run(pass.images[item]);
  else run(pass.views[item]);
}

}  // namespace jpeg
