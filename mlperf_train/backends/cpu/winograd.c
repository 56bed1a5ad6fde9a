// The transforms of Winograd's convolution F(STEP x STEP, 3 x 3), and their adjoints. winograd.py compiles this for a
// STEP of 2 or 4, and calls it. Images are [count][height][width][channels]. A tile or a filter becomes
// [SIDE][SIDE][channels].

#include <stdint.h>
#include <string.h>

enum { LANES = 8, SIDE = STEP + 2 };
typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));
typedef const float matrix_t[SIDE][SIDE];
typedef lanes square_t[SIDE][SIDE];

#if STEP == 4  // Each matrix has a row for each of the points 0, 1, -1, 2, -2 and infinity.
static matrix_t INPUT = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                         {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
static matrix_t OUTPUT = {{1, 0, 0, 0}, {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 2, 4, 8}, {1, -2, 4, -8}, {0, 0, 0, 1}};
static matrix_t FILTER = {{1 / 4.f, 0, 0},
                          {-1 / 6.f, -1 / 6.f, -1 / 6.f},
                          {-1 / 6.f, 1 / 6.f, -1 / 6.f},
                          {1 / 24.f, 1 / 12.f, 1 / 6.f},
                          {1 / 24.f, -1 / 12.f, 1 / 6.f},
                          {0, 0, 1}};
#else  // The points are 0, 1, -1 and infinity.
static matrix_t INPUT = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
static matrix_t OUTPUT = {{1, 0}, {1, 1}, {1, -1}, {0, 1}};
static matrix_t FILTER = {{1, 0, 0}, {.5f, .5f, .5f}, {.5f, -.5f, .5f}, {0, 0, 1}};
#endif

#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 6") for (int index = 0; index < (count); index++)

// Multiply the columns by the matrix or its transpose, and transpose the result. Unrolling removes the zeros.
INLINE void one_side(matrix_t matrix, int adjoint, int from, int to, int columns, square_t in, square_t out) {
    EACH(column, columns) EACH(row, to) {
        lanes sum = -(lanes){0};
        EACH(term, from) {
            const float factor = adjoint ? matrix[term][row] : matrix[row][term];
            if (factor != 0) sum += factor * in[term][column];
        }
        out[column][row] = sum;
    }
}

// Transform the square of `size` x `size` pixels into `tile`. With `adjoint`, write the tile's adjoint to the pixels,
// or add it if the squares overlap. A pixel outside the image is NULL.
INLINE void transform(matrix_t matrix, int size, int adjoint, float *pixels[SIDE][SIDE], float *tile, int64_t channels) {
    for (int64_t c = 0; c < channels; c += LANES) {
        square_t a, b;
        if (adjoint) {
            EACH(y, SIDE) EACH(x, SIDE) a[y][x] = *(lanes *)(tile + (SIDE * y + x) * channels + c);
            one_side(matrix, 1, SIDE, size, SIDE, a, b);
            one_side(matrix, 1, SIDE, size, size, b, a);
            EACH(y, size) EACH(x, size) if (pixels[y][x]) {
                lanes *pixel = (lanes *)(pixels[y][x] + c);
                *pixel = size == SIDE ? *pixel + a[y][x] : a[y][x];
            }
        } else {
            EACH(y, size) EACH(x, size) a[y][x] = pixels[y][x] ? *(lanes *)(pixels[y][x] + c) : (lanes){0};
            one_side(matrix, 0, size, SIDE, size, a, b);
            one_side(matrix, 0, size, SIDE, SIDE, b, a);
            EACH(y, SIDE) EACH(x, SIDE) *(lanes *)(tile + (SIDE * y + x) * channels + c) = a[y][x];
        }
    }
}

// Return the tiles along one side of an image. A filter is one tile.
INLINE int64_t tiles_along(int64_t size, int64_t pixels) { return size == 3 ? 1 : (pixels + STEP - 1) / STEP; }

// Transform one row of tiles. Tile (i, j) starts at pixel (STEP i - margin, STEP j - margin).
INLINE void tile_row(matrix_t matrix, int size, int adjoint, int64_t number, int64_t height, int64_t width,
                     int64_t channels, float *images, float *tiles) {
    const int64_t margin = size == SIDE, rows = tiles_along(size, height), columns = tiles_along(size, width);
    float *image = images + number / rows * height * width * channels;
    for (int64_t column = 0; column < columns; column++) {
        float *pixels[SIDE][SIDE], *tile = tiles + (number * columns + column) * SIDE * SIDE * channels;
        EACH(i, size) EACH(j, size) {
            const int64_t y = STEP * (number % rows) + i - margin, x = STEP * column + j - margin;
            pixels[i][j] = y >= 0 && y < height && x >= 0 && x < width ? image + (y * width + x) * channels : NULL;
        }
        transform(matrix, size, adjoint, pixels, tile, channels);
    }
}

// `size` is SIDE for an input, STEP for an output and 3 for filters.
void winograd(int64_t threads, int64_t size, int64_t adjoint, int64_t count, int64_t height, int64_t width,
              int64_t channels, float *images, float *tiles) {
    const int64_t rows = count * tiles_along(size, height), turns = size == SIDE && adjoint ? 2 : 1;
    for (int64_t turn = 0; turn < turns; turn++) {  // Neighbouring rows of input tiles add to the same pixels.
#pragma omp parallel for num_threads(threads) schedule(static)
        for (int64_t row = turn; row < rows; row += turns) {
#define CASE(matrix, side, way) \
    if (size == side && adjoint == way) tile_row(matrix, side, way, row, height, width, channels, images, tiles)
            CASE(INPUT, SIDE, 0);
            CASE(INPUT, SIDE, 1);
            CASE(OUTPUT, STEP, 0);
            CASE(OUTPUT, STEP, 1);
            CASE(FILTER, 3, 0);
            CASE(FILTER, 3, 1);
        }
    }
}
