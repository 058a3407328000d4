// Basic types and functions for both back ends. The `.h` files under kernels/ are compiled twice: by NVRTC for the GPU,
// and by the C++ compiler for the CPU.
#pragma once
#ifndef __CUDACC_RTC__
#include <math.h>
#include <string.h>
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr float MAX_FLOAT = 3.402823466e38f;

template <class T> constexpr T smaller(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T larger(T a, T b) { return a < b ? b : a; }
template <class T> constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
