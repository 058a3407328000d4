// Increments the step counter.
extern "C" __global__ void count_step(i64* step) { ++*step; }
