/* The two loops of neighbour sampling. sampler.py has the same in NumPy, and describes the arguments.
   Both wait for memory, so each asks for its cache lines some iterations ahead. */

#include <stdint.h>

#define MAX_WIDTH 64
#define AHEAD 32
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

/* Returns 0, or -1 if the offsets are damaged. A node's sources are read AHEAD iterations after they are chosen. */
int64_t draw(const int64_t *offsets, const int32_t *sources, int64_t edges, const int64_t *visits, int64_t count,
             int64_t width, uint64_t key, int32_t *table) {
    int64_t places[AHEAD][MAX_WIDTH], lengths[AHEAD];
    for (int64_t visit = 0; visit < count + AHEAD; visit++) {
        int64_t *chosen = places[visit % AHEAD], *length = lengths + visit % AHEAD;
        if (visit >= AHEAD) {
            int32_t *row = table + (int32_t)visits[visit - AHEAD] * width;
            for (int64_t slot = 0; slot < *length; slot++) row[slot] = sources[chosen[slot]];
        }
        if (visit >= count) continue;
        if (visit + AHEAD < count) __builtin_prefetch(offsets + (visits[visit + AHEAD] >> 32));
        __builtin_prefetch(table + (int32_t)visits[visit] * width, 1);
        int64_t node = visits[visit] >> 32, start = offsets[node], end = offsets[node + 1];
        if (start < 0 || end < start || end > edges) return -1;
        if (end - start > width) choose(mix(key + node * GOLDEN), end - start, width, chosen);
        else for (int64_t slot = 0; slot < width; slot++) chosen[slot] = slot;
        *length = end - start < width ? end - start : width;
        for (int64_t slot = 0; slot < *length; slot++) {
            chosen[slot] += start;
            __builtin_prefetch(sources + chosen[slot]);
        }
    }
    return 0;
}

static inline uint64_t hash_below(int32_t node, uint64_t size) { return (node * GOLDEN >> 32) * size >> 32; }

/* `seen` is a hash table of `size` pairs of a node and its row, which starts as all -1. */
int64_t merge(int32_t *table, int64_t count, int32_t *seen, uint64_t size, int32_t *nodes, int64_t next, int64_t end) {
    for (int64_t slot = 0; slot < count; slot++) {
        if (slot + 2 * AHEAD < count) __builtin_prefetch(seen + 2 * hash_below(table[slot + 2 * AHEAD], size));
        int32_t node = table[slot];
        if (node < 0) continue;
        uint64_t place = hash_below(node, size);
        while (seen[2 * place] >= 0 && seen[2 * place] != node) place = place + 1 < size ? place + 1 : 0;
        if (seen[2 * place] < 0) {
            if (next == end) return -1;
            seen[2 * place] = nodes[next] = node;
            seen[2 * place + 1] = next++;
        }
        table[slot] = seen[2 * place + 1];
    }
    return next;
}
