// Attention over a prefix tree in depth-first order, and its gradient. Scores never leave the cache.
// A task is ROWS queries that share a key head. Each has a lane of its own, so that nothing is summed across lanes.

#include "vectors.h"

#define ROWS 96  // Both are multiples of TILE, and ROWS of PANEL.
#define KEYS 48
#define VECTORS (ROWS / LANES)
#define UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))
#define ALIGNED __attribute__((aligned(64)))

// `q` and `out` are (tokens, kv_heads, group, size), `k` and `v` lack the group, and `log_sums` the size.
typedef struct {
    const real *q, *k, *v;
    real *out;
    float *log_sums;
    const i64 *positions, *ends, *horizons;  // A token's horizon is the last one that it sees, usually itself.
    const float *sinks;                      // For each head, or NULL.
    i64 tokens, kv_heads, group, k_size, v_size, window;
    double scale;
} Layer;

typedef struct {
    i64 head, count, first, last, next;  // The tokens of its queries, and where the search for keys goes on.
    i64 at[ROWS], keys[KEYS];
    mask token[VECTORS], position[VECTORS];
} Task;

// c = a b, or c += a b. `b` and `c` are dense, and an entry of `a` is a[row * down + step * across].
INLINE void multiply(float *c, const float *a, i64 down, i64 across, const float *b, i64 rows, i64 steps, i64 columns,
                     const int add) {
    for (i64 n = 0; n < columns; n += PANEL)
        for (i64 m = 0; m < rows; m += TILE) {
            vec sums[TILE][2] = {0};
            _Pragma("GCC unroll 4") for (i64 s = 0; s < steps; s++) {
                vec left = *(vec *)(b + s * columns + n), right = *(vec *)(b + s * columns + n + LANES);
                EACH(r, TILE) {
                    float x = a[(m + r) * down + s * across];
                    sums[r][0] += left * x, sums[r][1] += right * x;
                }
            }
            EACH(r, TILE) EACH(half, 2) {
                vec *to = (vec *)(c + (m + r) * columns + n) + half;
                *to = add ? *to + sums[r][half] : sums[r][half];
            }
        }
}

static void begin(Task *t, const Layer *l, i64 head, i64 start) {
    t->head = head, t->count = MIN(ROWS, l->tokens * l->group - start), t->next = 0;
    for (i64 i = 0; i < ROWS; i++) {
        i64 row = start + MIN(i, t->count - 1), token = row / l->group;
        t->at[i] = (token * l->kv_heads + head) * l->group + row % l->group;
        t->token[i / LANES][i % LANES] = l->horizons[token], t->position[i / LANES][i % LANES] = l->positions[token];
    }
    t->first = start / l->group, t->last = l->horizons[(start + t->count - 1) / l->group];
}

// Up to KEYS more of the first query's ancestors and the queries' own tokens. It steps over all other subtrees.
static i64 find_keys(Task *t, const Layer *l) {
    i64 count = 0, lowest = l->positions[t->first];
    for (i64 i = t->first; i <= t->last; i++) lowest = MIN(lowest, l->positions[i]);
    while (count < KEYS && t->next <= t->last)
        if (l->ends[t->next] <= t->first) t->next = l->ends[t->next];
        else if (l->positions[t->next++] > lowest - l->window) t->keys[count++] = (t->next - 1) * l->kv_heads + t->head;
    return count;
}

INLINE mask sees(const Task *t, const Layer *l, i64 token, int w) {
    return (t->token[w] >= (int32_t)token) & (t->token[w] < (int32_t)l->ends[token]) &
           (t->position[w] - (int32_t)l->positions[token] < (int32_t)l->window);
}

// `count` rows of `from`, times `scale`, padded with zeros to `rows` by whole panels.
static void gather(float *to, const real *from, const i64 *at, i64 count, i64 rows, i64 size, float scale) {
    for (i64 i = 0, width = UP(size, PANEL); i < rows; i++)
        for (i64 d = 0; d < width; d += LANES)
            *(vec *)(to + i * width + d) = i < count ? load(from + at[i] * size + d, size - d) * scale : all(0);
}

static void scatter(real *to, const float *from, const i64 *at, i64 count, i64 size, float scale) {
    for (i64 i = 0, width = UP(size, PANEL); i < count; i++)
        for (i64 d = 0; d < size; d += LANES)
            store(to + at[i] * size + d, size - d, *(vec *)(from + i * width + d) * scale);
}

static void scatter_add(float *to, const float *from, const i64 *at, i64 count, i64 size) {
    for (i64 i = 0, width = UP(size, PANEL); i < count; i++)
        for (i64 d = 0; d < size; d += LANES)
            store(to + at[i] * size + d, size - d, *(vec *)(from + i * width + d) + load(to + at[i] * size + d, size - d));
}

static void transpose(float *to, const float *from, i64 size) {
    for (i64 d = 0, width = UP(size, PANEL); d < size; d++)
        EACH(i, ROWS) to[d * ROWS + i] = from[i * width + d];
}

static void attend(const Layer *l, i64 head, i64 start) {
    i64 kw = UP(l->k_size, PANEL), vw = UP(l->v_size, PANEL), count;
    float q[ROWS * kw] ALIGNED, q_t[ROWS * kw] ALIGNED, out[ROWS * vw] ALIGNED, k[KEYS * kw] ALIGNED, v[KEYS * vw] ALIGNED;
    vec scores[KEYS][VECTORS], top[VECTORS], mass[VECTORS], kept[VECTORS];
    Task t;
    begin(&t, l, head, start);
    gather(q, l->q, t.at, t.count, ROWS, l->k_size, l->scale), transpose(q_t, q, l->k_size);
    memset(out, 0, sizeof out);
    for (int w = 0; w < VECTORS; w++) top[w] = all(-1e30f), mass[w] = all(0);
    for (i64 i = 0; l->sinks && i < ROWS; i++)
        top[i / LANES][i % LANES] = l->sinks[t.at[i] % (l->kv_heads * l->group)], mass[i / LANES][i % LANES] = 1;
    while ((count = find_keys(&t, l))) {
        gather(k, l->k, t.keys, count, UP(count, TILE), l->k_size, 1);
        gather(v, l->v, t.keys, count, count, l->v_size, 1);
        multiply((float *)scores, k, kw, 1, q_t, count, l->k_size, ROWS, 0);
        memcpy(kept, top, sizeof top);
        for (i64 j = 0; j < count; j++)
            for (i64 w = 0, token = t.keys[j] / l->kv_heads; w < VECTORS; w++) {
                scores[j][w] = choose(sees(&t, l, token, w), scores[j][w], all(-INFINITY));
                top[w] = larger(top[w], scores[j][w]);
            }
        for (int w = 0; w < VECTORS; w++) {
            vec sum = mass[w] * (kept[w] = exponential(kept[w] - top[w]));
            for (i64 j = 0; j < count; j++) sum += scores[j][w] = exponential(scores[j][w] - top[w]);
            mass[w] = sum;
        }
        for (i64 i = 0; i < ROWS; i++)
            for (i64 d = 0; d < vw; d += LANES) *(vec *)(out + i * vw + d) *= kept[i / LANES][i % LANES];
        multiply(out, (float *)scores, 1, ROWS, v, ROWS, count, vw, 1);
    }
    for (i64 i = 0; i < t.count; i++) {
        scatter(l->out, out + i * vw, t.at + i, 1, l->v_size, 1 / mass[i / LANES][i % LANES]);
        l->log_sums[t.at[i]] = top[i / LANES][i % LANES] + logf(mass[i / LANES][i % LANES]);
    }
}

static void differentiate(const Layer *l, i64 head, i64 start, const real *d_out, real *d_q, float *d_k, float *d_v) {
    i64 kw = UP(l->k_size, PANEL), vw = UP(l->v_size, PANEL), count;
    float q[ROWS * kw] ALIGNED, q_t[ROWS * kw] ALIGNED, pull[ROWS * vw] ALIGNED, pull_t[ROWS * vw] ALIGNED;
    float k[KEYS * kw] ALIGNED, v[KEYS * vw] ALIGNED, sums[ROWS * kw] ALIGNED;
    vec weights[KEYS][VECTORS], slopes[KEYS][VECTORS], log_sum[VECTORS], mean[VECTORS];
    Task t;
    begin(&t, l, head, start);
    gather(q, l->q, t.at, t.count, ROWS, l->k_size, l->scale), transpose(q_t, q, l->k_size);
    gather(pull, d_out, t.at, t.count, ROWS, l->v_size, 1), transpose(pull_t, pull, l->v_size);
    memset(sums, 0, sizeof sums);
    for (i64 i = 0; i < ROWS; i++) {
        vec products = {0};
        for (i64 d = 0; d < l->v_size; d += LANES)
            products += *(vec *)(pull + i * vw + d) * load(l->out + t.at[i] * l->v_size + d, l->v_size - d);
        mean[i / LANES][i % LANES] = total(products), log_sum[i / LANES][i % LANES] = l->log_sums[t.at[i]];
    }
    while ((count = find_keys(&t, l))) {
        gather(k, l->k, t.keys, count, UP(count, TILE), l->k_size, 1);
        gather(v, l->v, t.keys, count, UP(count, TILE), l->v_size, 1);
        multiply((float *)weights, k, kw, 1, q_t, count, l->k_size, ROWS, 0);
        multiply((float *)slopes, v, vw, 1, pull_t, count, l->v_size, ROWS, 0);
        for (i64 j = 0; j < count; j++)
            for (i64 w = 0, token = t.keys[j] / l->kv_heads; w < VECTORS; w++) {
                weights[j][w] = choose(sees(&t, l, token, w), exponential(weights[j][w] - log_sum[w]), all(0));
                slopes[j][w] = weights[j][w] * (slopes[j][w] - mean[w]);
            }
        multiply(sums, (float *)slopes, 1, ROWS, k, ROWS, count, kw, 1);
        // The copies of the keys and values are spent, and take their gradients.
        multiply(k, (float *)slopes, ROWS, 1, q, count, ROWS, kw, 0), scatter_add(d_k, k, t.keys, count, l->k_size);
        multiply(v, (float *)weights, ROWS, 1, pull, count, ROWS, vw, 0), scatter_add(d_v, v, t.keys, count, l->v_size);
    }
    scatter(d_q, sums, t.at, t.count, l->k_size, l->scale);
}

void forward(const Layer *l) {
    #pragma omp parallel for schedule(dynamic)
    for (i64 task = 0; task < UP(l->tokens * l->group, ROWS) / ROWS * l->kv_heads; task++)
        attend(l, task % l->kv_heads, task / l->kv_heads * ROWS);
}

// Each of `parts` adds to a `d_k` and a `d_v` of its own, in a fixed order, so that a run repeats bit for bit.
void backward(const Layer *l, const real *d_out, real *d_q, float *d_k, float *d_v, i64 parts) {
    #pragma omp parallel for schedule(dynamic)
    for (i64 task = 0; task < parts * l->kv_heads; task++) {
        i64 part = task % parts, before = part * l->tokens * l->kv_heads;
        for (i64 start = part * ROWS; start < l->tokens * l->group; start += parts * ROWS)
            differentiate(l, task / parts, start, d_out, d_q, d_k + before * l->k_size, d_v + before * l->v_size);
    }
}
