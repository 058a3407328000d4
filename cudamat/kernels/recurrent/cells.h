// The recurrent cells, for one unit of one sample at a time. The buffers are described in ops/recurrent.py.
//
// Each pass has `rounds` rounds. In a round, a unit takes the dot products of its weights with the values that all
// units published for the time `source_time`, if there is one. `fetch` loads its other operands before the dot products
// are ready, and `finish` completes the round. `for_each_prefetch` visits the addresses that a round would miss in the
// caches.
#pragma once
#include "common/portable.h"

enum CellKind { RELU_CELL, TANH_CELL, GRU_CELL, LSTM_CELL };  // Mirrors ops/recurrent.py.

struct Recurrence {
  i64 cell, samples, steps, hidden, is_reversed, pitch, gates_pitch, lengths_pitch;

  constexpr int gates() const { return cell == LSTM_CELL ? 4 : cell == GRU_CELL ? 3 : 1; }
  constexpr int saved() const { return cell >= GRU_CELL ? 4 : 1; }
  constexpr int time(int step) const { return is_reversed ? steps - 1 - step : step; }
  constexpr i64 frame(int row, int step) const { return row * steps + time(step); }
};

// `Math` reads, writes and publishes elements of its Type, and has a logistic and a tanh of matching accuracy.
template <class Math> struct ForwardCells {
  using T = typename Math::Type;
  const T* projected;
  const float *bias, *lengths;
  const T *initial_state, *initial_cell;
  T *y, *final_state, *final_cell, *previous, *saved;
  float* memory;

  struct Fetched {
    T projected[4], state;
    float bias[4], memory, length;
  };

  static constexpr int rounds(Recurrence config) { return config.steps; }
  static constexpr int source_time(Recurrence config, int round) { return config.time(round); }
  const T* published() const { return previous; }

  void start(Recurrence config, int row, int unit) const {
    const auto given = [&](const T* initial) { return initial ? Math::read(initial[row * config.pitch + unit]) : 0; };
    store_state(config, row, unit, 0, given(initial_state), given(initial_cell));
  }

  template <class Prefetch>
  void for_each_prefetch(Recurrence config, int row, int unit, int step, Prefetch prefetch) const {
    const i64 frame = config.frame(row, step);
    for (int gate = 0; gate < config.gates(); ++gate)
      prefetch(projected + frame * config.gates_pitch + gate * config.hidden + unit);
    prefetch(previous + frame * config.pitch + unit);
  }

  Fetched fetch(Recurrence config, int row, int unit, int step) const {
    const i64 frame = config.frame(row, step);
    Fetched fetched = {};
    for (int gate = 0; gate < config.gates(); ++gate) {
      fetched.projected[gate] = projected[frame * config.gates_pitch + gate * config.hidden + unit];
      if (bias) fetched.bias[gate] = bias[gate * config.hidden + unit];
    }
    if (config.cell >= GRU_CELL) fetched.memory = memory[frame * config.hidden + unit];
    fetched.length = config.steps;
    if (lengths)
      fetched.length = lengths[row * config.lengths_pitch], fetched.state = previous[frame * config.pitch + unit];
    return fetched;
  }

  void finish(Recurrence config, int row, int unit, int step, const Fetched& fetched,
              const float (&products)[4]) const {
    float a[4] = {}, state, cell = fetched.memory;
    for (int gate = 0; gate < config.gates(); ++gate)
      a[gate] = Math::read(fetched.projected[gate]) + fetched.bias[gate] + products[gate];
    if (config.cell == LSTM_CELL) {
      cell = Math::logistic(a[1]) * cell + Math::logistic(a[0]) * Math::tanh(a[2]);
      state = Math::logistic(a[3]) * Math::tanh(cell);
    } else if (config.cell == GRU_CELL) {
      a[3] = fetched.bias[2] + products[2], a[2] = Math::read(fetched.projected[2]) + Math::logistic(a[0]) * a[3];
      const float update = Math::logistic(a[1]);
      state = (1 - update) * Math::tanh(a[2]) + update * fetched.memory;
    } else {
      state = config.cell == TANH_CELL ? Math::tanh(a[0]) : larger(a[0], 0.f);
    }
    const bool has_ended = !(config.time(step) < fetched.length);
    if (has_ended) state = config.cell == GRU_CELL ? fetched.memory : Math::read(fetched.state), cell = fetched.memory;
    store_state(config, row, unit, step + 1, state, cell);
    const i64 frame = config.frame(row, step);
    y[frame * config.pitch + unit] = Math::written(has_ended ? 0 : state);
    for (int i = 0; saved && i < config.saved(); ++i)
      saved[(frame * config.saved() + i) * config.hidden + unit] = Math::written(a[i]);
  }

  void store_state(Recurrence config, int row, int unit, int step, float state, float cell) const {
    if (step < config.steps) {
      Math::publish(previous + config.frame(row, step) * config.pitch + unit, state);
      if (config.cell >= GRU_CELL)
        memory[config.frame(row, step) * config.hidden + unit] = config.cell == GRU_CELL ? state : cell;
    } else {
      final_state[row * config.pitch + unit] = Math::written(state);
      if (config.cell == LSTM_CELL) final_cell[row * config.pitch + unit] = Math::written(cell);
    }
  }
};

// Round r backpropagates through step `steps - 1 - r`. The last round computes the gradients of the initial states.
template <class Math> struct BackwardCells {
  using T = typename Math::Type;
  const T* saved;
  const float *memory, *lengths;
  const T *dy, *final_state, *final_cell;  // The last two, and the initial ones below, are gradients.
  T *projected, *recurrent, *initial_state, *initial_cell;
  float* carried;  // for each unit, the gradients of its state and its cell that pass through no weights

  struct Fetched {
    T saved[4], dy;
    float memory, length, state, cell;
  };

  static constexpr int rounds(Recurrence config) { return config.steps + 1; }
  static constexpr int source_time(Recurrence config, int round) {
    return round ? config.time(config.steps - round) : -1;
  }
  const T* published() const { return recurrent; }
  float* own(Recurrence config, int row, int unit) const { return carried + 2 * (row * config.hidden + unit); }

  void start(Recurrence config, int row, int unit) const {
    const auto given = [&](const T* last) { return last ? Math::read(last[row * config.pitch + unit]) : 0; };
    own(config, row, unit)[0] = given(final_state), own(config, row, unit)[1] = given(final_cell);
  }

  template <class Prefetch>
  void for_each_prefetch(Recurrence config, int row, int unit, int round, Prefetch prefetch) const {
    const i64 frame = config.frame(row, config.steps - 1 - round);
    for (int i = 0; i < config.saved(); ++i) prefetch(saved + (frame * config.saved() + i) * config.hidden + unit);
    for (int gate = 0; gate < config.gates(); ++gate)
      prefetch(recurrent + frame * config.gates_pitch + gate * config.hidden + unit);
    if (dy) prefetch(dy + frame * config.pitch + unit);
    if (config.cell >= GRU_CELL) prefetch(memory + frame * config.hidden + unit);
  }

  Fetched fetch(Recurrence config, int row, int unit, int round) const {
    Fetched fetched = {};
    fetched.state = own(config, row, unit)[0], fetched.cell = own(config, row, unit)[1];
    if (round == config.steps) return fetched;
    const i64 frame = config.frame(row, config.steps - 1 - round);
    for (int i = 0; i < config.saved(); ++i)
      fetched.saved[i] = saved[(frame * config.saved() + i) * config.hidden + unit];
    if (dy) fetched.dy = dy[frame * config.pitch + unit];
    if (config.cell >= GRU_CELL) fetched.memory = memory[frame * config.hidden + unit];
    fetched.length = lengths ? lengths[row * config.lengths_pitch] : config.steps;
    return fetched;
  }

  void finish(Recurrence config, int row, int unit, int round, const Fetched& fetched,
              const float (&products)[4]) const {
    const float later = fetched.state + products[0], dh = later + Math::read(fetched.dy);
    if (round == config.steps) {
      initial_state[row * config.pitch + unit] = Math::written(later);
      if (config.cell == LSTM_CELL) initial_cell[row * config.pitch + unit] = Math::written(fetched.cell);
      return;
    }
    const auto a = [&](int i) { return Math::read(fetched.saved[i]); };
    float da[4] = {}, state = 0, cell = 0, reset = 1;
    if (config.cell == LSTM_CELL) {
      const float i = Math::logistic(a(0)), f = Math::logistic(a(1)), g = Math::tanh(a(2)), o = Math::logistic(a(3));
      const float squashed = Math::tanh(f * fetched.memory + i * g),
                  dc = fetched.cell + dh * o * (1 - squashed * squashed);
      da[0] = dc * g * i * (1 - i);
      da[1] = dc * fetched.memory * f * (1 - f);
      da[2] = dc * i * (1 - g * g);
      da[3] = dh * squashed * o * (1 - o), cell = dc * f;
    } else if (config.cell == GRU_CELL) {
      const float update = Math::logistic(a(1)), candidate = Math::tanh(a(2));
      reset = Math::logistic(a(0)), da[2] = dh * (1 - update) * (1 - candidate * candidate);
      da[0] = da[2] * a(3) * reset * (1 - reset);
      da[1] = dh * (fetched.memory - candidate) * update * (1 - update);
      state = dh * update;
    } else {
      const float y = Math::tanh(a(0));
      da[0] = config.cell == TANH_CELL ? dh * (1 - y * y) : a(0) > 0 ? dh : 0;
    }
    const int step = config.steps - 1 - round;
    const bool has_ended = !(config.time(step) < fetched.length);
    for (int gate = 0; gate < config.gates(); ++gate) {
      const i64 at = config.frame(row, step) * config.gates_pitch + gate * config.hidden + unit;
      Math::publish(recurrent + at, has_ended ? 0 : gate == 2 ? da[gate] * reset : da[gate]);
      if (config.cell == GRU_CELL) projected[at] = Math::written(has_ended ? 0 : da[gate]);
    }
    own(config, row, unit)[0] = has_ended ? later : state, own(config, row, unit)[1] = has_ended ? fetched.cell : cell;
  }
};
