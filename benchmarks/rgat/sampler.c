/* The two loops of neighbour sampling. sampler.py has the same in NumPy, and describes the arguments.
   Both wait for memory, so each asks for its cache lines some iterations ahead. */

#include <stdint.h>

#define MAX_WIDTH 64
#define BLOCK 32
#define AHEAD 24
#define GOLDEN 0x9E3779B97F4A7C15ull

static inline uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return x ^ x >> 31;
}

/* Floyd's algorithm: every subset of `width` numbers below `degree` is equally likely. */
static inline void choose(uint64_t stream, int64_t degree, int64_t width, int64_t *chosen) {
    for (int64_t slot = 0; slot < width; slot++) {
        int64_t top = degree - width + slot, pick = mix(stream + slot * GOLDEN) % (uint64_t)(top + 1);
        int taken = 0;
        for (int64_t other = 0; other < slot; other++) taken |= chosen[other] == pick;
        chosen[slot] = taken ? top : pick;
    }
}

/* Returns 0, or -1 if the offsets are damaged. */
int64_t draw(const int64_t *offsets, const int32_t *sources, int64_t edges, const int32_t *nodes, int64_t count,
             int64_t width, uint64_t key, int32_t *table) {
    int64_t places[BLOCK * MAX_WIDTH];
    for (int64_t first = 0; first < count; first += BLOCK) {
        int64_t rows = count - first < BLOCK ? count - first : BLOCK;
        for (int64_t row = 0; row < rows; row++) {
            if (first + row + AHEAD < count) __builtin_prefetch(offsets + nodes[first + row + AHEAD]);
            int64_t node = nodes[first + row], start = offsets[node], end = offsets[node + 1];
            int64_t *chosen = places + row * width;
            if (start < 0 || end < start || end > edges) return -1;
            if (end - start > width) choose(mix(key + node * GOLDEN), end - start, width, chosen);
            else for (int64_t slot = 0; slot < width; slot++) chosen[slot] = slot;
            for (int64_t slot = 0; slot < width; slot++) {
                chosen[slot] = slot < end - start ? start + chosen[slot] : -1;
                if (chosen[slot] >= 0) __builtin_prefetch(sources + chosen[slot]);
            }
        }
        for (int64_t slot = 0; slot < rows * width; slot++)
            table[first * width + slot] = places[slot] < 0 ? -1 : sources[places[slot]];
    }
    return 0;
}

/* `seen` is a hash table of 2 ** bits pairs of a node and its row, which starts as all -1. */
int64_t merge(int32_t *table, int64_t count, int32_t *seen, int64_t bits, int32_t *nodes, int64_t next, int64_t end) {
    uint64_t mask = (1ull << bits) - 1;
    for (int64_t slot = 0; slot < count; slot++) {
        if (slot + AHEAD < count) __builtin_prefetch(seen + 2 * (table[slot + AHEAD] * GOLDEN >> (64 - bits)));
        int32_t node = table[slot];
        if (node < 0) continue;
        uint64_t place = node * GOLDEN >> (64 - bits);
        while (seen[2 * place] >= 0 && seen[2 * place] != node) place = (place + 1) & mask;
        if (seen[2 * place] < 0) {
            if (next == end) return -1;
            seen[2 * place] = nodes[next] = node;
            seen[2 * place + 1] = next++;
        }
        table[slot] = seen[2 * place + 1];
    }
    return next;
}
