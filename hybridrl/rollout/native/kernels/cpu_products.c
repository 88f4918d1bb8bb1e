// Products over prepacked weights: on Intel's matrix units where they serve, and else on vectors.
// Each output is one sum in a fixed order, whatever the number of threads or the other rows.

#include "vectors.h"

#define BLOCK 48  // The rows that stay in the cache while the panels pass.

const i64 panel_width = PANEL;

// From (outputs, inputs) to (panels, inputs, PANEL), so that a product reads the weights in one stream.
// Here and in the products, `inputs` counts words.
void pack(const word *weight, word *packed, i64 inputs, i64 outputs) {
    #pragma omp parallel for schedule(static)
    for (i64 n = 0; n < outputs; n += PANEL)
        for (i64 k = 0; k < inputs; k++)
            EACH(j, PANEL)
                packed[n * inputs + k * PANEL + j] = weight[MIN(n + j, outputs - 1) * inputs + k];
}

INLINE void add_products(const int rows, vec (*sums)[2], const word *x, i64 stride, const word *weights) {
    vec both[2] = {*(unaligned *)weights, *(unaligned *)(weights + LANES)};
    EACH(r, rows) EACH(half, 2) sums[r][half] = add_product(sums[r][half], both[half], x[r * stride]);
}

// One tile by one panel. Meanwhile it fetches a share of the next panel, so that memory and arithmetic overlap, and
// from four places at once, since one stream leaves a third of the bandwidth unused.
INLINE void multiply(const int rows, const word *x, const word *panel, i64 inputs, vec (*out)[2], const word *ahead,
                     i64 pace) {
    vec sums[TILE][2] = {0};
    i64 k = 0;
    for (; k + 4 <= inputs; k += 4, ahead += pace)
        EACH(i, 4) {
            EACH(line, PANEL / 16) __builtin_prefetch(ahead + i * (inputs * PANEL / 4) + 16 * line, 0, 2);
            add_products(rows, sums, x + k + i, inputs, panel + (k + i) * PANEL);
        }
    for (; k < inputs; k++) add_products(rows, sums, x + k, inputs, panel + k * PANEL);
    EACH(r, rows) out[r][0] = sums[r][0], out[r][1] = sums[r][1];
}

// The sums of one row with the panel that starts at `first`.
INLINE void keep(const vec *sums, const real *bias, real *row, i64 add, i64 first, i64 outputs) {
    EACH(half, 2) {
        i64 at = first + half * LANES, left = outputs - at;
        vec sum = bias ? sums[half] + load(bias + at, left) : sums[half];
        store(row + at, left, add ? sum + load(row + at, left) : sum);
    }
}

void linear(const word *x, const word *packed, const real *bias, real *y, i64 add, i64 rows, i64 inputs, i64 outputs) {
    #pragma omp parallel
    for (i64 top = 0; top < rows; top += BLOCK) {
        i64 height = MIN(BLOCK, rows - top), tiles = (height + TILE - 1) / TILE, pace = (PANEL + tiles - 1) / tiles;
        #pragma omp for schedule(static) nowait
        for (i64 n = 0; n < outputs; n += PANEL)
            for (i64 t = 0; t < tiles; t++) {
                i64 first = top + height * t / tiles, count = top + height * (t + 1) / tiles - first;
                const word *panel = packed + n * inputs, *ahead = panel + PANEL * inputs + t * pace * inputs / 4;
                vec sums[TILE][2];
                #define CASE(n) case n: multiply(n, x + first * inputs, panel, inputs, sums, ahead, pace); break;
                switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
                for (i64 r = 0; r < count; r++) keep(sums[r], bias, y + (first + r) * outputs, add, n, outputs);
            }
    }
}

#if defined BFLOAT16 && defined __AMX_BF16__ && defined __AVX512BF16__ && defined __linux__
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use the matrix units once it has asked: ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA.
int ask_for_units(void) { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }

// Two runs of rows by one panel, which has the layout that the units read. It fetches `lines` of each quarter of
// `ahead` with each step.
INLINE void multiply_on_units(const word *upper, const word *lower, const word *panel, i64 inputs,
                              vec (*sums)[LANES][2], const word *ahead, i64 lines) {
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    for (i64 k = 0; k < inputs; k += LANES) {
        _tile_loadd(4, upper + k, 4 * inputs); _tile_loadd(5, lower + k, 4 * inputs);
        _tile_loadd(6, panel + k * PANEL, 4 * PANEL); _tile_loadd(7, panel + k * PANEL + LANES, 4 * PANEL);
        _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(1, 4, 7); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
        for (i64 line = 0; line < lines; line++, ahead += 16)
            EACH(i, 4) __builtin_prefetch(ahead + i * (inputs * PANEL / 4), 0, 2);
    }
    _tile_stored(0, &sums[0][0][0], 4 * PANEL); _tile_stored(1, &sums[0][0][1], 4 * PANEL);
    _tile_stored(2, &sums[1][0][0], 4 * PANEL); _tile_stored(3, &sums[1][0][1], 4 * PANEL);
    __asm__ volatile("" : : "r"(sums) : "memory");  // GCC does not see what the units read and write.
}

// `inputs` is a multiple of LANES.
void linear_on_units(const word *x, const word *packed, const real *bias, real *y, i64 add, i64 rows, i64 inputs,
                     i64 outputs) {
    i64 tall = MIN(LANES, (rows + 1) / 2);
    struct { uint8_t palette[16]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {{1}};
    EACH(i, 8) shapes.bytes[i] = 4 * LANES, shapes.rows[i] = i < 6 ? tall : LANES;
    __asm__ volatile("" : : "r"(&shapes) : "memory");
    #pragma omp parallel
    {
        _tile_loadconfig(&shapes);
        #pragma omp for schedule(static) nowait
        for (i64 n = 0; n < outputs; n += PANEL)
            for (i64 top = 0; top < rows; top += 2 * tall) {
                // A run that would pass the last row starts earlier, and its first sums are left unused.
                i64 starts[2] = {MIN(top, rows - tall), MIN(top + tall, rows - tall)};
                const word *panel = packed + n * inputs;
                vec sums[2][LANES][2];
                multiply_on_units(x + starts[0] * inputs, x + starts[1] * inputs, panel, inputs, sums,
                                  panel + PANEL * inputs, top ? 0 : PANEL / 4);
                EACH(run, 2)
                    for (i64 r = top + run * tall; r < starts[run] + tall; r++)
                        keep(sums[run][r - starts[run]], bias, y + r * outputs, add, n, outputs);
            }
        _tile_release();
    }
}
#endif
