// Runs the STAGE of JPEG decoding that has this number. See plan.h.
#include "jpeg/stages.h"

struct ThreadBlock {
  template <class Body> void each(Body body) const {
    body(int(threadIdx.x));
    __syncthreads();
  }
  template <class Body> bool any(Body body) const { return __syncthreads_or(body(int(threadIdx.x))); }
};

using Stage = jpeg::StageAt<STAGE>;

extern "C" __global__ __launch_bounds__(Stage::THREADS) void decode_jpeg(const jpeg::Pass pass) {
  __shared__ Stage stage;
  jpeg::run_block<STAGE>(stage, ThreadBlock{}, pass, blockIdx.x, blockIdx.y);
}
