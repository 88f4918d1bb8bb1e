// Gated linear recurrences over the segments of a prefix tree, and their gradient. For each token and head:
//   D = decay * S;  w = rate * (v - D'k), or without the delta rule rate * v;  S = D + k w';  out = S'q.
// A state of (k_size, v_size) stays in the cache, so token after token is faster here than the form in chunks.

#include <stdlib.h>

#include "vectors.h"

#define SPAN 16  // The tokens between two states that the backward pass keeps.
#define VECTORS(n) (((n) + LANES - 1) / LANES)

// All are float32, as (tokens, heads, size). `decay` has a size of 1 or of `k_size`, and `rate` has none.
typedef struct { float *q, *k, *v, *decay, *rate; } Inputs;

// `states` is (segments, heads, k_size, v_size). A segment starts from its parent's, or with -1 from zeros.
typedef struct {
    Inputs x;
    float *out, *states;
    const i64 *bounds, *parents;
    i64 segments, heads, k_size, v_size, decay_size, delta;
} Layer;

// Here a state is `columns` of `rows` vectors, and both sizes are padded with zeros.
#define SHAPE const i64 blocks = VECTORS(l->k_size), rows = blocks * LANES, columns = VECTORS(l->v_size), size = rows * columns

INLINE void read_token(const Layer *l, i64 at, float *q, float *k, float *decay) {
    for (i64 i = 0, n = l->k_size; i < n; i += LANES) {
        store(q + i, LANES, load(l->x.q + at * n + i, n - i)), store(k + i, LANES, load(l->x.k + at * n + i, n - i));
        store(decay + i, LANES, l->decay_size == 1 ? all(l->x.decay[at]) : load(l->x.decay + at * n + i, n - i));
    }
}

static void start(const Layer *l, i64 segment, i64 head, vec *state) {
    SHAPE;
    memset(state, 0, size * sizeof(vec));
    if (l->parents[segment] < 0) return;
    const float *from = l->states + (l->parents[segment] * l->heads + head) * l->k_size * l->v_size;
    for (i64 i = 0; i < l->k_size; i++)
        for (i64 j = 0; j < columns; j++) state[j * rows + i] = load(from + i * l->v_size + j * LANES, l->v_size - j * LANES);
}

// One token. `before` may be `after`. `errors` takes w / rate, if it is given, and `out` the output.
INLINE void advance(const Layer *l, i64 at, const vec *before, vec *after, vec *errors, float *out) {
    SHAPE;
    float q[rows], k[rows], a[rows];
    read_token(l, at, q, k, a);
    for (i64 j = 0; j < columns; j++, before += rows, after += rows) {
        vec known[8] = {0}, read[8] = {0}, error = load(l->x.v + at * l->v_size + j * LANES, l->v_size - j * LANES);
        for (i64 i = 0; i < rows; i += 8) EACH(r, 8) known[r] += (after[i + r] = before[i + r] * a[i + r]) * k[i + r];
        if (l->delta) EACH(r, 8) error -= known[r];
        vec w = error * l->x.rate[at];
        for (i64 i = 0; i < rows; i += 8) EACH(r, 8) read[r] += (after[i + r] += w * k[i + r]) * q[i + r];
        EACH(r, 7) read[0] += read[r + 1];
        if (errors) errors[j] = error;
        if (out) store(out + at * l->v_size + j * LANES, l->v_size - j * LANES, read[0]);
    }
}

static void run(const Layer *l, i64 segment, i64 head) {
    SHAPE;
    vec state[size];
    start(l, segment, head, state);
    for (i64 t = l->bounds[segment]; t < l->bounds[segment + 1]; t++) advance(l, t * l->heads + head, state, state, NULL, l->out);
    float *to = l->states + (segment * l->heads + head) * l->k_size * l->v_size;
    for (i64 i = 0; i < l->k_size; i++)
        for (i64 j = 0; j < columns; j++) store(to + i * l->v_size + j * LANES, l->v_size - j * LANES, state[j * rows + i]);
}

// A parent comes before its children. In decoding each segment is its own parent.
void forward(const Layer *l) {
    #pragma omp parallel for
    for (i64 head = 0; head < l->heads; head++)
        for (i64 segment = 0; segment < l->segments; segment++) run(l, segment, head);
}

// Takes `pull`, the gradient of the state after a token, to that of the state before it.
INLINE void retreat(const Layer *l, i64 at, const vec *before, const vec *errors, vec *pull, const float *d_out, Inputs d) {
    SHAPE;
    float q[rows], k[rows], a[rows];
    vec d_q[rows], d_k[rows], d_a[rows], d_rate = {0}, d_decay = {0};
    read_token(l, at, q, k, a);
    memset(d_q, 0, sizeof d_q), memset(d_k, 0, sizeof d_k), memset(d_a, 0, sizeof d_a);
    for (i64 j = 0; j < columns; j++, before += rows, pull += rows) {
        i64 place = at * l->v_size + j * LANES, left = l->v_size - j * LANES;
        vec asked = load(d_out + place, left), w = errors[j] * l->x.rate[at], d_w[8] = {0};
        for (i64 i = 0; i < rows; i += 8) EACH(r, 8) d_w[r] += (pull[i + r] += asked * q[i + r]) * k[i + r];
        EACH(r, 7) d_w[0] += d_w[r + 1];
        vec d_v = d_w[0] * l->x.rate[at], d_known = l->delta ? -d_v : all(0);
        store(d.v + place, left, d_v);
        d_rate += d_w[0] * errors[j];
        for (i64 i = 0; i < rows; i++) {
            vec decayed = before[i] * a[i], d_decayed = pull[i] + d_known * k[i];
            d_q[i] += (decayed + w * k[i]) * asked;
            d_k[i] += pull[i] * w + decayed * d_known;
            d_a[i] += d_decayed * before[i];
            pull[i] = d_decayed * a[i];
        }
    }
    for (i64 i = 0, n = l->k_size; i < n; i += LANES) {
        store(d.q + at * n + i, n - i, totals(d_q + i)), store(d.k + at * n + i, n - i, totals(d_k + i));
        if (l->decay_size > 1) store(d.decay + at * n + i, n - i, totals(d_a + i));
        else EACH(r, LANES) d_decay += d_a[i + r];
    }
    if (l->decay_size == 1) d.decay[at] = total(d_decay);
    d.rate[at] = total(d_rate);
}

static int differentiate(const Layer *l, i64 head, const float *d_out, Inputs d) {
    SHAPE;
    i64 marks = 0;
    for (i64 s = 0; s < l->segments; s++) marks = MAX(marks, (l->bounds[s + 1] - l->bounds[s] + SPAN - 1) / SPAN);
    vec *pulls = aligned_alloc(sizeof(vec), (l->segments + marks + SPAN + 1) * size * sizeof(vec)), errors[SPAN][columns];
    if (!pulls) return 1;
    vec *kept = pulls + l->segments * size, *recent = kept + marks * size;
    memset(pulls, 0, l->segments * size * sizeof(vec));
    for (i64 s = l->segments - 1; s >= 0; s--) {
        i64 first = l->bounds[s], length = l->bounds[s + 1] - first, last = (length - 1) / SPAN;
        vec *pull = pulls + s * size;
        start(l, s, head, kept);
        for (i64 t = 0; t < last * SPAN; t++)
            advance(l, (first + t) * l->heads + head, kept + (t + SPAN - 1) / SPAN * size, kept + (t / SPAN + 1) * size, NULL, NULL);
        for (i64 mark = last; mark >= 0; mark--) {
            i64 count = MIN(SPAN, length - mark * SPAN), at = (first + mark * SPAN) * l->heads + head;
            memcpy(recent, kept + mark * size, size * sizeof(vec));
            for (i64 t = 0; t < count; t++) advance(l, at + t * l->heads, recent + t * size, recent + (t + 1) * size, errors[t], NULL);
            for (i64 t = count - 1; t >= 0; t--) retreat(l, at + t * l->heads, recent + t * size, errors[t], pull, d_out, d);
        }
        for (i64 i = 0; l->parents[s] >= 0 && i < size; i++) pulls[l->parents[s] * size + i] += pull[i];
    }
    free(pulls);
    return 0;
}

// Returns whether it ran out of memory.
int backward(const Layer *l, const float *d_out, float *d_q, float *d_k, float *d_v, float *d_decay, float *d_rate) {
    int failed = 0;
    #pragma omp parallel for reduction(| : failed)
    for (i64 head = 0; head < l->heads; head++) failed |= differentiate(l, head, d_out, (Inputs){d_q, d_k, d_v, d_decay, d_rate});
    return failed;
}
