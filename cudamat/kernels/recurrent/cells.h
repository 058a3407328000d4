// The recurrent cells, for one unit of one case at a time. The buffers are described in ops/recurrent.py.
//
// Either pass has `rounds`. In each, a unit takes products of its weights with what all units published for the time
// `source_time`, if there is one. It `fetch`es whatever else it needs before those are ready, and then `finish`es.
// `foresee` calls back with the places that a round will need from beyond the caches.
#pragma once
#include "common/portable.h"

enum CellKind { RELU_CELL, TANH_CELL, GRU_CELL, LSTM_CELL };  // as in ops/recurrent.py

struct Sweep {
  i64 cell, cases, steps, hidden, is_reversed, pitch, gates_pitch, lengths_pitch;

  constexpr int gates() const { return cell == LSTM_CELL ? 4 : cell == GRU_CELL ? 3 : 1; }
  constexpr int saved() const { return cell >= GRU_CELL ? 4 : 1; }
  constexpr int time(int step) const { return is_reversed ? steps - 1 - step : step; }
  constexpr i64 frame(int row, int step) const { return row * steps + time(step); }
};

// `Math` reads, writes and publishes elements of its Type, and has a logistic and a tanh to match.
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

  static constexpr int rounds(Sweep how) { return how.steps; }
  static constexpr int source_time(Sweep how, int round) { return how.time(round); }
  const T* published() const { return previous; }

  void start(Sweep how, int row, int unit) const {
    const auto given = [&](const T* initial) { return initial ? Math::read(initial[row * how.pitch + unit]) : 0; };
    hand_on(how, row, unit, 0, given(initial_state), given(initial_cell));
  }

  template <class Need> void foresee(Sweep how, int row, int unit, int step, Need need) const {
    const i64 frame = how.frame(row, step);
    for (int gate = 0; gate < how.gates(); ++gate) need(projected + frame * how.gates_pitch + gate * how.hidden + unit);
    need(previous + frame * how.pitch + unit);
  }

  Fetched fetch(Sweep how, int row, int unit, int step) const {
    const i64 frame = how.frame(row, step);
    Fetched got = {};
    for (int gate = 0; gate < how.gates(); ++gate) {
      got.projected[gate] = projected[frame * how.gates_pitch + gate * how.hidden + unit];
      if (bias) got.bias[gate] = bias[gate * how.hidden + unit];
    }
    if (how.cell >= GRU_CELL) got.memory = memory[frame * how.hidden + unit];
    got.length = how.steps;
    if (lengths) got.length = lengths[row * how.lengths_pitch], got.state = previous[frame * how.pitch + unit];
    return got;
  }

  void finish(Sweep how, int row, int unit, int step, const Fetched& got, const float (&products)[4]) const {
    float a[4] = {}, state, cell = got.memory;
    for (int gate = 0; gate < how.gates(); ++gate)
      a[gate] = Math::read(got.projected[gate]) + got.bias[gate] + products[gate];
    if (how.cell == LSTM_CELL) {
      cell = Math::logistic(a[1]) * cell + Math::logistic(a[0]) * Math::tanh(a[2]);
      state = Math::logistic(a[3]) * Math::tanh(cell);
    } else if (how.cell == GRU_CELL) {
      a[3] = got.bias[2] + products[2], a[2] = Math::read(got.projected[2]) + Math::logistic(a[0]) * a[3];
      const float kept = Math::logistic(a[1]);
      state = (1 - kept) * Math::tanh(a[2]) + kept * got.memory;
    } else {
      state = how.cell == TANH_CELL ? Math::tanh(a[0]) : larger(a[0], 0.f);
    }
    const bool has_ended = !(how.time(step) < got.length);
    if (has_ended) state = how.cell == GRU_CELL ? got.memory : Math::read(got.state), cell = got.memory;
    hand_on(how, row, unit, step + 1, state, cell);
    const i64 frame = how.frame(row, step);
    y[frame * how.pitch + unit] = Math::written(has_ended ? 0 : state);
    for (int i = 0; saved && i < how.saved(); ++i)
      saved[(frame * how.saved() + i) * how.hidden + unit] = Math::written(a[i]);
  }

  void hand_on(Sweep how, int row, int unit, int step, float state, float cell) const {
    if (step < how.steps) {
      Math::publish(previous + how.frame(row, step) * how.pitch + unit, state);
      if (how.cell >= GRU_CELL) memory[how.frame(row, step) * how.hidden + unit] = how.cell == GRU_CELL ? state : cell;
    } else {
      final_state[row * how.pitch + unit] = Math::written(state);
      if (how.cell == LSTM_CELL) final_cell[row * how.pitch + unit] = Math::written(cell);
    }
  }
};

// Round r takes the gradient back through step `steps - 1 - r`, and the last round to the initial states.
template <class Math> struct BackwardCells {
  using T = typename Math::Type;
  const T* saved;
  const float *memory, *lengths;
  const T *dy, *final_state, *final_cell;  // the last two, and the initial ones below, are gradients
  T *projected, *recurrent, *initial_state, *initial_cell;
  float* carried;  // for each unit, the gradients of its state and its cell that pass through no weights

  struct Fetched {
    T saved[4], dy;
    float memory, length, state, cell;
  };

  static constexpr int rounds(Sweep how) { return how.steps + 1; }
  static constexpr int source_time(Sweep how, int round) { return round ? how.time(how.steps - round) : -1; }
  const T* published() const { return recurrent; }
  float* own(Sweep how, int row, int unit) const { return carried + 2 * (row * how.hidden + unit); }

  void start(Sweep how, int row, int unit) const {
    const auto given = [&](const T* last) { return last ? Math::read(last[row * how.pitch + unit]) : 0; };
    own(how, row, unit)[0] = given(final_state), own(how, row, unit)[1] = given(final_cell);
  }

  template <class Need> void foresee(Sweep how, int row, int unit, int round, Need need) const {
    const i64 frame = how.frame(row, how.steps - 1 - round);
    for (int i = 0; i < how.saved(); ++i) need(saved + (frame * how.saved() + i) * how.hidden + unit);
    for (int gate = 0; gate < how.gates(); ++gate) need(recurrent + frame * how.gates_pitch + gate * how.hidden + unit);
    if (dy) need(dy + frame * how.pitch + unit);
    if (how.cell >= GRU_CELL) need(memory + frame * how.hidden + unit);
  }

  Fetched fetch(Sweep how, int row, int unit, int round) const {
    Fetched got = {};
    got.state = own(how, row, unit)[0], got.cell = own(how, row, unit)[1];
    if (round == how.steps) return got;
    const i64 frame = how.frame(row, how.steps - 1 - round);
    for (int i = 0; i < how.saved(); ++i) got.saved[i] = saved[(frame * how.saved() + i) * how.hidden + unit];
    if (dy) got.dy = dy[frame * how.pitch + unit];
    if (how.cell >= GRU_CELL) got.memory = memory[frame * how.hidden + unit];
    got.length = lengths ? lengths[row * how.lengths_pitch] : how.steps;
    return got;
  }

  void finish(Sweep how, int row, int unit, int round, const Fetched& got, const float (&products)[4]) const {
    const float later = got.state + products[0], dh = later + Math::read(got.dy);
    if (round == how.steps) {
      initial_state[row * how.pitch + unit] = Math::written(later);
      if (how.cell == LSTM_CELL) initial_cell[row * how.pitch + unit] = Math::written(got.cell);
      return;
    }
    const auto a = [&](int i) { return Math::read(got.saved[i]); };
    float da[4] = {}, state = 0, cell = 0, reset = 1;
    if (how.cell == LSTM_CELL) {
      const float i = Math::logistic(a(0)), f = Math::logistic(a(1)), g = Math::tanh(a(2)), o = Math::logistic(a(3));
      const float squashed = Math::tanh(f * got.memory + i * g), dc = got.cell + dh * o * (1 - squashed * squashed);
      da[0] = dc * g * i * (1 - i), da[1] = dc * got.memory * f * (1 - f), da[2] = dc * i * (1 - g * g);
      da[3] = dh * squashed * o * (1 - o), cell = dc * f;
    } else if (how.cell == GRU_CELL) {
      const float kept = Math::logistic(a(1)), fresh = Math::tanh(a(2));
      reset = Math::logistic(a(0)), da[2] = dh * (1 - kept) * (1 - fresh * fresh);
      da[0] = da[2] * a(3) * reset * (1 - reset), da[1] = dh * (got.memory - fresh) * kept * (1 - kept),
      state = dh * kept;
    } else {
      const float y = Math::tanh(a(0));
      da[0] = how.cell == TANH_CELL ? dh * (1 - y * y) : a(0) > 0 ? dh : 0;
    }
    const int step = how.steps - 1 - round;
    const bool has_ended = !(how.time(step) < got.length);
    for (int gate = 0; gate < how.gates(); ++gate) {
      const i64 at = how.frame(row, step) * how.gates_pitch + gate * how.hidden + unit;
      Math::publish(recurrent + at, has_ended ? 0 : gate == 2 ? da[gate] * reset : da[gate]);
      if (how.cell == GRU_CELL) projected[at] = Math::written(has_ended ? 0 : da[gate]);
    }
    own(how, row, unit)[0] = has_ended ? later : state, own(how, row, unit)[1] = has_ended ? got.cell : cell;
  }
};
