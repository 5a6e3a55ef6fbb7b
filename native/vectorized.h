// Marks a function that is compiled, with all that it calls, for each instruction set. All give the same bits.
#pragma once

#if defined(__x86_64__) && defined(__GLIBC__)
#define XTENSOR_VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define XTENSOR_VECTORIZED
#endif
