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
