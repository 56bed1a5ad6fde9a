// The transforms of Winograd's convolution F(4 x 4, 3 x 3), and their adjoints. winograd.py compiles and calls them.
// Images are [count][height][width][channels]. A tile or a filter becomes [6][6][channels].

#include <stdint.h>
#include <string.h>

enum { LANES = 8 };
typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

// Each matrix has a row for each of the points 0, 1, -1, 2, -2 and infinity.
static const float INPUT[6][6] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                                  {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
static const float OUTPUT[6][6] = {{1, 0, 0, 0}, {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 2, 4, 8}, {1, -2, 4, -8}, {0, 0, 0, 1}};
static const float FILTER[6][6] = {{1 / 4.f, 0, 0},
                                   {-1 / 6.f, -1 / 6.f, -1 / 6.f},
                                   {-1 / 6.f, 1 / 6.f, -1 / 6.f},
                                   {1 / 24.f, 1 / 12.f, 1 / 6.f},
                                   {1 / 24.f, -1 / 12.f, 1 / 6.f},
                                   {0, 0, 1}};

#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 6") for (int index = 0; index < (count); index++)

// Multiply the columns by the matrix or its transpose, and transpose the result. Unrolling removes the zeros.
INLINE void one_side(const float matrix[6][6], int adjoint, int from, int to, int columns, lanes in[6][6], lanes out[6][6]) {
    EACH(column, columns) EACH(row, to) {
        lanes sum = -(lanes){0};
        EACH(term, from) {
            const float factor = adjoint ? matrix[term][row] : matrix[row][term];
            if (factor != 0) sum += factor * in[term][column];
        }
        out[column][row] = sum;
    }
}

// Transform the square of `size` x `size` pixels into `tile`, or with `adjoint` add the tile's adjoint to the pixels.
// A pixel outside the image is NULL.
INLINE void transform(const float matrix[6][6], int size, int adjoint, float *pixels[6][6], float *tile, int64_t channels) {
    for (int64_t c = 0; c < channels; c += LANES) {
        lanes a[6][6], b[6][6];
        if (adjoint) {
            EACH(y, 6) EACH(x, 6) a[y][x] = *(lanes *)(tile + (6 * y + x) * channels + c);
            one_side(matrix, 1, 6, size, 6, a, b);
            one_side(matrix, 1, 6, size, size, b, a);
            EACH(y, size) EACH(x, size) if (pixels[y][x]) *(lanes *)(pixels[y][x] + c) += a[y][x];
        } else {
            EACH(y, size) EACH(x, size) a[y][x] = pixels[y][x] ? *(lanes *)(pixels[y][x] + c) : (lanes){0};
            one_side(matrix, 0, size, 6, size, a, b);
            one_side(matrix, 0, size, 6, 6, b, a);
            EACH(y, 6) EACH(x, 6) *(lanes *)(tile + (6 * y + x) * channels + c) = a[y][x];
        }
    }
}

// Transform one row of tiles. Tile (i, j) starts at pixel (4i - margin, 4j - margin).
INLINE void tile_row(const float matrix[6][6], int size, int adjoint, int64_t number, int64_t height, int64_t width,
                     int64_t channels, float *images, float *tiles) {
    const int64_t margin = size == 6, rows = (height + 3) / 4, columns = (width + 3) / 4;
    float *image = images + number / rows * height * width * channels;
    for (int64_t column = 0; column < columns; column++) {
        float *pixels[6][6];
        EACH(i, size) EACH(j, size) {
            const int64_t y = 4 * (number % rows) + i - margin, x = 4 * column + j - margin;
            pixels[i][j] = y >= 0 && y < height && x >= 0 && x < width ? image + (y * width + x) * channels : NULL;
        }
        transform(matrix, size, adjoint, pixels, tiles + (number * columns + column) * 36 * channels, channels);
    }
}

// `size` is 6 for an input, 4 for an output and 3 for filters, each of which is an image of one tile.
void winograd(int64_t threads, int64_t size, int64_t adjoint, int64_t count, int64_t height, int64_t width,
              int64_t channels, float *images, float *tiles) {
    const int64_t rows = count * ((height + 3) / 4), turns = size == 6 && adjoint ? 2 : 1;
    for (int64_t turn = 0; turn < turns; turn++) {  // Neighbouring rows of input tiles add to the same pixels.
#pragma omp parallel for num_threads(threads) schedule(static)
        for (int64_t row = turn; row < rows; row += turns) {
#define CASE(matrix, side, way) \
    if (size == side && adjoint == way) tile_row(matrix, side, way, row, height, width, channels, images, tiles)
            CASE(INPUT, 6, 0);
            CASE(INPUT, 6, 1);
            CASE(OUTPUT, 4, 0);
            CASE(OUTPUT, 4, 1);
            CASE(FILTER, 3, 0);
            CASE(FILTER, 3, 1);
        }
    }
}
