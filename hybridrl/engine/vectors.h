// Vectors of float32 for the C kernels, with the extensions of GCC and Clang.

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#define PANEL (2 * LANES)  // The columns of a product that are summed side by side.
#define TILE 6             // The rows whose sums for a panel fill 12 of AVX2's 16 registers.
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef vec unaligned __attribute__((aligned(4)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));

INLINE vec choose(mask where, vec a, vec b) { return (vec)((where & (mask)a) | (~where & (mask)b)); }
INLINE vec all(float x) { return (vec){0} + x; }

INLINE vec exponential(vec x) {
    x = choose(x > 87, all(87), x);
    vec rounded = x * 1.44269504f + 0x1.8p23f, n = rounded - 0x1.8p23f;  // The nearest power of two.
    vec rest = x - n * 0.693359375f + n * 2.12194440e-4f, series = all(1.0f / 5040);  // ln 2 in two parts.
    const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    EACH(i, 7) series = series * rest + taylor[i];
    return choose(x < -87, all(0), series * (vec)(((mask)rounded + 127) << 23));
}

// The first `count` numbers, or all LANES of them.
INLINE vec load(const float *from, i64 count) {
    if (count >= LANES) return *(unaligned *)from;
    vec x = {0};
    for (i64 i = 0; i < count; i++) x[i] = from[i];
    return x;
}

INLINE void store(float *to, i64 count, vec x) {
    if (count >= LANES) *(unaligned *)to = x;
    else for (i64 i = 0; i < count; i++) to[i] = x[i];
}
