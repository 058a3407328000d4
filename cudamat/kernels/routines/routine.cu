// Runs the routine CHOSEN, with one thread per cell or one team per column. See routine.h.
template <class Unit, class... Parameters> inline void run(void (*)(Unit, Parameters...), const Call& call) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  Unit unit;
  if constexpr (is_same<Unit, Team>) {
    const int size = call.team_size;
    unit = {thread >> (__ffs(size) - 1), int(threadIdx.x & (size - 1)), size};
    if (unit.column >= call.columns) return;
  } else {
    const i64 size = call.rows * call.columns;
    if (thread >= size) return;
    const i64 column = size >> 32 ? thread / call.rows : u32(thread) / u32(call.rows);
    unit = {thread - column * call.rows, column, thread};
  }
  unpack(Types<Parameters...>(), call.words, [&](Parameters... arguments) { CHOSEN(unit, arguments...); });
}

extern "C" __global__ __launch_bounds__(256) void routine(const Call call) { run(CHOSEN, call); }
