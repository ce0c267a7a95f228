#pragma once
#ifndef FACTOR
#define FACTOR 1
#endif
#ifndef OFFSET
#define OFFSET 0
#endif
#ifdef __CUDACC__
__device__
#else
extern "C"
#endif
inline float times_factor(float value) { return value * FACTOR + OFFSET; }
