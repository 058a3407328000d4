// Scales part of an image with the arithmetic of Pillow's `resize`, but in vectors, which is several times as fast.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>
#define MAY_HAVE_AVX2
#endif

namespace resampling {

enum Filter { BILINEAR = 1, BICUBIC, LANCZOS };  // each is the pixels that it reaches to a side
constexpr int FRACTION_BITS = 22, HALF = 1 << (FRACTION_BITS - 1), ROWS = 8, RUN = 32, BANDS = 3;

inline double weight_at(int filter, double x) {
  const auto sinc = [](double x) { return x == 0 ? 1 : std::sin(x * 3.141592653589793) / (x * 3.141592653589793); };
  if ((x = std::abs(x)) >= filter) return 0;
  if (filter == BILINEAR) return 1 - x;
  if (filter == LANCZOS) return sinc(x) * sinc(x / 3);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

// For each of `count` pixels that span from `start` to `end` of `size`: its first source, and its weights.
struct Axis {
  std::vector<int> firsts, counts, weights;
  size_t pitch;

  Axis(int filter, int size, double start, double end, int count) {
    const double step = (end - start) / count, stretch = std::max(step, 1.0), reach = filter * stretch;
    pitch = 2 * size_t(std::ceil(reach)) + 1;
    weights.resize(count * pitch);
    std::vector<double> own(pitch);
    for (int i = 0; i < count; ++i) {
      const double centre = start + (i + 0.5) * step;
      const int first = std::max(int(centre - reach + 0.5), 0),
                taps = std::min(int(centre + reach + 0.5), size) - first;
      double total = 0;
      for (int j = 0; j < taps; ++j) total += own[j] = weight_at(filter, (first + j - centre + 0.5) * (1 / stretch));
      for (int j = 0; j < taps; ++j) weights[i * pitch + j] = std::lround(own[j] / total * (1 << FRACTION_BITS));
      firsts.push_back(first), counts.push_back(taps);
    }
  }

  int length() const { return firsts.size(); }
};

// Pixel `i` of N lines side by side, whose sources lie `stride` apart.
template <int N, bool AVX2> void blend(const Axis& axis, int i, const uint8_t* sources, size_t stride, uint8_t* out) {
  int sums[N];
  std::fill_n(sums, N, HALF);
  sources += axis.firsts[i] * stride;
  for (int j = 0; j < axis.counts[i]; ++j, sources += stride)
    for (int n = 0, weight = axis.weights[i * axis.pitch + j]; n < N; ++n) sums[n] += sources[n] * weight;
  for (int n = 0; n < N; ++n) out[n] = std::clamp(sums[n] >> FRACTION_BITS, 0, 255);
}

#ifdef MAY_HAVE_AVX2
// For colour pixels, whose fourth byte is unused. Each band gets a vector of sums, which needs no shuffles.
template <>
__attribute__((target("avx2"))) inline void blend<RUN, true>(const Axis& axis, int i, const uint8_t* sources,
                                                             size_t stride, uint8_t* out) {
  const __m256i byte = _mm256_set1_epi32(255), half = _mm256_set1_epi32(HALF), zero = _mm256_setzero_si256();
  __m256i sums[BANDS] = {half, half, half}, joined = zero;
  const int* weights = &axis.weights[i * axis.pitch];
  sources += axis.firsts[i] * stride;
  for (int j = 0, count = axis.counts[i]; j < count; ++j, sources += stride) {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(sources));
    for (int n = 0; n < BANDS; ++n) {
      const __m256i values = _mm256_and_si256(_mm256_srli_epi32(words, 8 * n), byte);
      sums[n] = _mm256_add_epi32(sums[n], _mm256_mullo_epi32(values, _mm256_set1_epi32(weights[j])));
    }
  }
  for (int n = 0; n < BANDS; ++n) {
    const __m256i clamped = _mm256_min_epi32(_mm256_max_epi32(_mm256_srai_epi32(sums[n], FRACTION_BITS), zero), byte);
    joined = _mm256_or_si256(joined, _mm256_slli_epi32(clamped, 8 * n));
  }
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), joined);
}
#endif

inline uint8_t* bytes(void* pixels) { return static_cast<uint8_t*>(pixels); }

// Along x, ROWS rows at a time, which are turned so that they lie side by side. A pixel is a byte or a word.
template <bool AVX2, class Pixel>
void scale_rows(const Pixel* image, int width, int height, const Axis& x, Pixel* turned, Pixel* out) {
  for (int top = 0; top < height; top += ROWS) {
    for (int row = 0; row < std::min(ROWS, height - top); ++row)
      for (int i = 0; i < width; ++i) turned[size_t(i) * ROWS + row] = image[size_t(top + row) * width + i];
    for (int i = 0; i < x.length(); ++i) {
      Pixel column[ROWS];
      blend<sizeof column, AVX2>(x, i, bytes(turned), sizeof column, bytes(column));
      for (int row = 0; row < ROWS; ++row) out[size_t(top + row) * x.length() + i] = column[row];
    }
  }
}

// Along y, into a plane for each band. It reads up to RUN bytes past the end.
template <bool AVX2, int BYTES>
void scale_columns(const uint8_t* image, int width, const Axis& y, uint8_t* line, uint8_t* planes) {
  for (int i = 0; i < y.length(); ++i) {
    for (int at = 0; at < BYTES * width; at += RUN) blend<RUN, AVX2>(y, i, image + at, BYTES * width, line + at);
    for (int band = 0; band < std::min(BYTES, BANDS); ++band) {
      uint8_t* __restrict out = planes + (size_t(band) * y.length() + i) * width;
      for (int at = 0; at < width; ++at) out[at] = line[BYTES * at + band];
    }
  }
}

template <bool AVX2, class Pixel>
void scale_both(const Pixel* image, int width, int height, const Axis& x, const Axis& y, uint8_t* planes) {
  std::vector<Pixel> line(std::max<size_t>(size_t(width) * ROWS, x.length() + RUN));
  std::vector<Pixel> narrowed((size_t(height) + ROWS) * x.length() + RUN);
  scale_rows<AVX2>(image, width, height, x, line.data(), narrowed.data());
  scale_columns<AVX2, sizeof(Pixel)>(bytes(narrowed.data()), x.length(), y, bytes(line.data()), planes);
}

#ifdef MAY_HAVE_AVX2
template <class... Arguments> __attribute__((target("avx2"), flatten)) void with_avx2(const Arguments&... arguments) {
  scale_both<true>(arguments...);
}
#endif

// `box` is left, top, right, bottom.
inline void scale(const uint8_t* image, bool is_grey, int width, int height, const double* box, int across, int down,
                  int filter, uint8_t* planes) {
  const Axis x(filter, width, box[0], box[2], across), y(filter, height, box[1], box[3], down);
  if (is_grey) return scale_both<false>(image, width, height, x, y, planes);
  const auto* words = reinterpret_cast<const uint32_t*>(image);
#ifdef MAY_HAVE_AVX2
  if (__builtin_cpu_supports("avx2")) return with_avx2(words, width, height, x, y, planes);
#endif
  scale_both<false>(words, width, height, x, y, planes);
}

}  // namespace resampling
