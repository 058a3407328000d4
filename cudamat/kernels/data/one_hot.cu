// Turns each frame's index into a one-hot pixel. Constants: PIXELS, FRAMES, and PITCH, the pitch of the indices.
#include "common/epilogue.cuh"

extern "C" __global__ void one_hot(const float* indices, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<PIXELS, OUT_VECTOR> item;
  if (!item.exists) return;
  const float index = indices[i64(item.pixel / FRAMES) * PITCH + item.pixel % FRAMES];
  float values[OUT_VECTOR];
#pragma unroll
  for (int i = 0; i < OUT_VECTOR; ++i) values[i] = index == item.channel + i;
  epilogue.write(item.pixel, item.channel, values);
}
