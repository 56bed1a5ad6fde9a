// Memory-bound loops, fused into as few passes as possible. native.py compiles and calls them.
// An image matrix has a row for each pixel and a column for each channel. Its values are bf16 under -DBF16, else fp32.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

enum { ROWS_IN_FLOAT = 128 };  // Partial sums over this many rows are floats, and their total is a double.

#ifdef BF16
typedef uint16_t stored;

static inline float to_float(stored value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

// Round to nearest, ties to even.
static inline stored from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline stored masked(stored value, stored gate) { return value & -((gate & 0x7FFF) != 0); }
#else
typedef float stored;

static inline float to_float(stored value) { return value; }
static inline stored from_float(float value) { return value; }

// This masks the bits, since compilers turn a float comparison into a branch.
static inline stored masked(stored value, stored gate) {
    union { float value; uint32_t bits; } kept = {value}, by = {gate};
    kept.bits &= -((by.bits & 0x7FFFFFFF) != 0);
    return kept.value;
}
#endif

// Each thread adds its rows' a and a * b into sums[thread][2][channels].
// If `gate` is not NULL, a counts as 0 wherever gate is 0, and the masked a is written to `gated`.
void column_sums(int64_t threads, int64_t rows, int64_t channels, const stored *a, const stored *b,
                 const stored *gate, stored *gated, double *sums) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t first = 0; first < rows; first += ROWS_IN_FLOAT) {
        float plain[channels], products[channels];
        memset(plain, 0, sizeof plain);
        memset(products, 0, sizeof products);
        for (int64_t row = first; row < rows && row < first + ROWS_IN_FLOAT; row++) {
            const int64_t at = row * channels;
            const stored *counted = gate ? gated + at : a + at;
            if (gate) {
#pragma omp simd
                for (int64_t c = 0; c < channels; c++) gated[at + c] = masked(a[at + c], gate[at + c]);
            }
#pragma omp simd
            for (int64_t c = 0; c < channels; c++) {
                plain[c] += to_float(counted[c]);
                products[c] += to_float(counted[c]) * to_float(b[at + c]);
            }
        }
        double *own = sums + omp_get_thread_num() * 2 * channels;
        for (int64_t c = 0; c < channels; c++) {
            own[c] += plain[c];
            own[channels + c] += products[c];
        }
    }
}

// out = max(p * a + q * b + r, least), with p, q and r in factors[3][channels]. `out` may be `a`.
void combine_columns(int64_t threads, int64_t rows, int64_t channels, const stored *a, const stored *b,
                     const float *factors, float least, stored *out) {
    const float *p = factors, *q = p + channels, *r = q + channels;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t row = 0; row < rows; row++) {
        const int64_t at = row * channels;
#pragma omp simd
        for (int64_t c = 0; c < channels; c++) {
            const float value = p[c] * to_float(a[at + c]) + q[c] * to_float(b[at + c]) + r[c];
            out[at + c] = from_float(value < least ? least : value);  // NaN stays NaN.
        }
    }
}

enum { VALUES_IN_FLOAT = 4096 };

static inline int64_t end_of(int64_t first, int64_t count) {
    return first + VALUES_IN_FLOAT < count ? first + VALUES_IN_FLOAT : count;
}

// Apply LARS to one matrix, as ops/optim.py does.
void lars(int64_t threads, int64_t count, float *weight, const float *gradient, float *velocity, float momentum,
          float decay, float eta, float rate) {
    double weight_squares = 0, gradient_squares = 0;
#pragma omp parallel for num_threads(threads) schedule(static) reduction(+ : weight_squares, gradient_squares)
    for (int64_t first = 0; first < count; first += VALUES_IN_FLOAT) {
        float w = 0, g = 0;
        const int64_t end = end_of(first, count);
#pragma omp simd reduction(+ : w, g)
        for (int64_t i = first; i < end; i++) {
            w += weight[i] * weight[i];
            g += gradient[i] * gradient[i];
        }
        weight_squares += w;
        gradient_squares += g;
    }
    const float weight_norm = sqrt(weight_squares), gradient_norm = sqrt(gradient_squares);
    if (weight_norm > 0 && gradient_norm > 0) rate *= eta * weight_norm / (gradient_norm + decay * weight_norm);
#pragma omp parallel for simd num_threads(threads) schedule(static)
    for (int64_t i = 0; i < count; i++) {
        velocity[i] = momentum * velocity[i] + rate * (gradient[i] + decay * weight[i]);
        weight[i] -= velocity[i];
    }
}

// Apply LAMB to one matrix, as ops/optim.py does. The update overwrites the gradient.
void lamb(int64_t threads, int64_t count, float *weight, float *gradient, float *mean, float *square, float step1,
          float step2, float decay, float scale, float epsilon, float rate) {
    double weight_squares = 0, update_squares = 0;
#pragma omp parallel for num_threads(threads) schedule(static) reduction(+ : weight_squares, update_squares)
    for (int64_t first = 0; first < count; first += VALUES_IN_FLOAT) {
        float w = 0, u = 0;
        const int64_t end = end_of(first, count);
#pragma omp simd reduction(+ : w, u)
        for (int64_t i = first; i < end; i++) {
            mean[i] += step1 * (gradient[i] - mean[i]);
            square[i] += step2 * (gradient[i] * gradient[i] - square[i]);
            gradient[i] = scale * mean[i] / (sqrtf(square[i]) + epsilon) + decay * weight[i];
            w += weight[i] * weight[i];
            u += gradient[i] * gradient[i];
        }
        weight_squares += w;
        update_squares += u;
    }
    if (weight_squares > 0 && update_squares > 0) rate *= sqrt(weight_squares / update_squares);
#pragma omp parallel for simd num_threads(threads) schedule(static)
    for (int64_t i = 0; i < count; i++) weight[i] -= rate * gradient[i];
}

// Apply Adagrad to one tensor, as ops/adagrad.py does.
void adagrad(int64_t threads, int64_t count, float *weight, const float *gradient, float *square, float rate,
             float epsilon) {
#pragma omp parallel for simd num_threads(threads) schedule(static)
    for (int64_t i = 0; i < count; i++) {
        square[i] += gradient[i] * gradient[i];
        weight[i] -= rate * gradient[i] / (sqrtf(square[i]) + epsilon);
    }
}

// A table's rows are far apart in memory, so each is requested this many lookups before its use.
enum { LOOKUPS_AHEAD = 12, LINE_BYTES = 64, DIGIT_BITS = 11 };

static inline void prefetch(const void *row, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes; offset += LINE_BYTES) __builtin_prefetch((const char *)row + offset);
}

// Sum the rows of each bag. A sample has `lookups` keys, and `starts` divides them into bags.
void pool_rows(int64_t threads, int64_t samples, int64_t lookups, int64_t bags, int64_t width, const float *weights,
               const int32_t *keys, const int32_t *starts, stored *sums) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t sample = 0; sample < samples; sample++) {
        float sum[width];
        for (int64_t bag = 0; bag < bags; bag++) {
            memset(sum, 0, sizeof sum);
            for (int64_t at = sample * lookups + starts[bag]; at < sample * lookups + starts[bag + 1]; at++) {
                if (at + LOOKUPS_AHEAD < samples * lookups)
                    prefetch(weights + keys[at + LOOKUPS_AHEAD] * width, sizeof sum);
                const float *row = weights + keys[at] * width;
#pragma omp simd
                for (int64_t i = 0; i < width; i++) sum[i] += row[i];
            }
            stored *out = sums + (sample * bags + bag) * width;
#pragma omp simd
            for (int64_t i = 0; i < width; i++) out[i] = from_float(sum[i]);
        }
    }
}

typedef struct {
    uint32_t row, bag;  // The bag counts over all samples.
} use;

// A stable radix sort by row. It returns whichever of the two arrays holds the result.
static use *sorted_by_row(use *uses, use *spare, int64_t count, int64_t rows) {
    for (int shift = 0; (rows - 1) >> shift; shift += DIGIT_BITS) {
        const uint32_t mask = (1 << DIGIT_BITS) - 1;
        int64_t places[(1 << DIGIT_BITS) + 1] = {0};
        for (int64_t at = 0; at < count; at++) places[(uses[at].row >> shift & mask) + 1]++;
        for (uint32_t digit = 1; digit <= mask; digit++) places[digit] += places[digit - 1];
        for (int64_t at = 0; at < count; at++) spare[places[uses[at].row >> shift & mask]++] = uses[at];
        use *const filled = spare;
        spare = uses;
        uses = filled;
    }
    return uses;
}

// Apply Adagrad to the rows in `keys`, as ops/adagrad.py does. `scratch` has room for two uses for each key.
void adagrad_rows(int64_t threads, int64_t samples, int64_t lookups, int64_t bags, int64_t rows, int64_t width,
                  float *weights, float *squares, const int32_t *keys, const int32_t *bag_of_column,
                  const stored *gradients, use *scratch, float scale, float rate, float epsilon) {
    const int64_t count = samples * lookups;
    for (int64_t sample = 0, at = 0; sample < samples; sample++)
        for (int64_t column = 0; column < lookups; column++, at++)
            scratch[at] = (use){keys[at], sample * bags + bag_of_column[column]};
    const use *uses = sorted_by_row(scratch, scratch + count, count, rows);
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4096)
    for (int64_t first = 0; first < count; first++) {
        const uint32_t row = uses[first].row;
        if (first && uses[first - 1].row == row) continue;  // A row's first use takes all the others with it.
        float sum[width];
        memset(sum, 0, sizeof sum);
        for (int64_t at = first; at < count && uses[at].row == row; at++) {
            if (at + LOOKUPS_AHEAD < count) {
                const use *later = uses + at + LOOKUPS_AHEAD;
                prefetch(gradients + later->bag * width, width * sizeof *gradients);
                if (later->row != later[-1].row) {
                    prefetch(weights + later->row * width, sizeof sum);
                    prefetch(squares + later->row * width, sizeof sum);
                }
            }
            const stored *gradient = gradients + uses[at].bag * width;
#pragma omp simd
            for (int64_t i = 0; i < width; i++) sum[i] += to_float(gradient[i]);
        }
        float *weight = weights + row * width, *square = squares + row * width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            const float gradient = scale * sum[i];
            square[i] += gradient * gradient;
            weight[i] -= rate * gradient / (sqrtf(square[i]) + epsilon);
        }
    }
}
