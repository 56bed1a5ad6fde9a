// Decode a rectangle of a baseline JPEG to exactly libjpeg's pixels. jpeg_crop.py compiles and calls this.
// A block's end can only be found by following its Huffman codes. Outside the rectangle their lengths suffice, so one
// lookup steps over several. A unit is the standard's MCU: the blocks of all components for one patch of pixels.

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
    LOOKUP_BITS = 11,
    LOOKUPS = 1 << LOOKUP_BITS,
    LONGEST_CODE = 16,
    MAX_DC_BITS = 11,
    SIDE = 8,
    COEFFICIENTS = SIDE * SIDE,
    LAST = COEFFICIENTS - 1,
    END_OF_BLOCK = COEFFICIENTS + 16,  // No run of zeros advances this far.
    MAX_COMPONENTS = 3,
    PADDING = 512,  // A block has under 256 bytes, so the end of the data is checked only once for each.
};

// jpeg_crop.py fills these three. The sampling is grey, 4:4:4, 4:2:2 or 4:2:0.
typedef struct { uint8_t counts[LONGEST_CODE], symbols[256]; } StoredCodes;
typedef struct { StoredCodes dc, ac; uint8_t quantisation[COEFFICIENTS]; } StoredTables;
typedef struct { int32_t size, chroma_step, start, stop; } Axis;  // In pixels. `start` and `stop` bound the crop.

// `bits` counts codes and their values, and is 0 if the lookup has no answer. `advance` counts coefficients.
typedef struct { uint8_t bits, advance; uint16_t mask; } Code;  // `mask` selects the value's bits.
typedef struct { uint8_t bits, first_advance; uint16_t advance; int16_t first_value, last_value; } Pair;
typedef struct { uint8_t bits, advance; uint16_t ends_block; } Step;

typedef struct {
    const StoredTables *stored;
    int16_t quantisation[COEFFICIENTS];  // By rows.
    Code dc[LOOKUPS], ac[LOOKUPS];
    Pair pairs[LOOKUPS];      // The first two AC coefficients, if they lie within the lookup.
    Step steps[2 * LOOKUPS];  // steps[2^n + bits] passes all the AC codes that lie within those n bits.
} Tables;

typedef struct { const uint8_t *next; uint64_t window; unsigned count; } Reader;  // The window's top bits come next.
typedef struct { int count, first, stop; } Units;  // Along one axis: all units, and those that the crop needs.
typedef struct { uint8_t *samples; int64_t stride; } Plane;  // One component of the units that the crop needs.

// Where each coefficient goes, in the order of the scan.
static const uint8_t ZIGZAG[COEFFICIENTS] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

static inline int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

// Huffman tables.

// A symbol holds a run of zeros and the size of the value after it. Without a value, all but one run end the block.
static inline Code code_of(int length, int symbol) {
    int zeros = symbol / 16, size = symbol % 16;
    return (Code){length + size, size || zeros == 15 ? zeros + 1 : END_OF_BLOCK, (1 << size) - 1};
}

// The lower half of a size's numbers stands for the negative values.
static inline int value_of(Code code, uint64_t window) {
    int number = window >> (64 - code.bits) & code.mask;
    return number - (code.mask & -(number <= code.mask / 2));
}

// Return false if the table has more codes than their lengths allow, or too large a symbol.
static bool build_codes(Code *codes, const StoredCodes *stored, int max_symbol) {
    memset(codes, 0, LOOKUPS * sizeof *codes);
    for (int length = 1, number = 0, index = 0; length <= LONGEST_CODE; length++, number *= 2) {
        int stop = index + stored->counts[length - 1], endings = LOOKUPS >> length;
        if (stop > 256 || number + stop - index >= 1 << length) return false;
        for (; index < stop; index++, number++) {
            if (stored->symbols[index] > max_symbol) return false;
            Code code = code_of(length, stored->symbols[index]);
            for (int ending = 0; ending < endings; ending++) codes[number * endings + ending] = code;
        }
    }
    return true;
}

// Find a code that is too long for the lookup. The codes of one length are consecutive numbers.
__attribute__((cold))
static Code long_code(const StoredCodes *stored, uint64_t window) {
    for (int length = 1, first = 0, index = 0; length <= LONGEST_CODE; length++) {
        int count = stored->counts[length - 1], offset = (int)(window >> (64 - length)) - first;
        if (offset < count) return code_of(length, stored->symbols[index + offset]);
        index += count;
        first = (first + count) * 2;
    }
    return (Code){0};
}

// The step for some bits is their first code, and then the step for the bits that this leaves.
static void build_steps(Step *steps, const Code *codes) {
    for (int width = 0; width <= LOOKUP_BITS; width++) {
        for (int bits = 0; bits < 1 << width;) {
            Code code = codes[bits << (LOOKUP_BITS - width)];
            bool fits = code.bits && code.bits - __builtin_popcount(code.mask) <= width;
            bool ends_block = code.advance == END_OF_BLOCK;
            Step first = fits ? (Step){code.bits, ends_block ? 0 : code.advance, ends_block} : (Step){0};
            int left = fits && code.bits < width ? width - code.bits : 0;
            for (int rest = 0; rest < 1 << left; rest++, bits++) {
                Step next = left && !ends_block ? steps[(1 << left) + rest] : (Step){0};
                steps[(1 << width) + bits] =
                    (Step){first.bits + next.bits, first.advance + next.advance, first.ends_block | next.ends_block};
            }
        }
    }
}

// A lone coefficient is paired with a zero, which is stored first and changes nothing.
static inline Pair lone(Code code, uint64_t window) {
    return (Pair){code.bits, 1, code.advance, 0, value_of(code, window)};
}

static void build_pairs(Pair *pairs, const Code *codes) {
    memset(pairs, 0, LOOKUPS * sizeof *pairs);
    for (uint64_t bits = 0; bits < LOOKUPS; bits++) {
        Code first = codes[bits];
        if (!first.bits || first.bits > LOOKUP_BITS) continue;
        uint64_t window = bits << (64 - LOOKUP_BITS), rest = window << first.bits;
        Code last = codes[rest >> (64 - LOOKUP_BITS)];
        pairs[bits] = lone(first, window);
        if (first.advance == END_OF_BLOCK || !last.bits || first.bits + last.bits > LOOKUP_BITS) continue;
        pairs[bits] = (Pair){
            first.bits + last.bits, first.advance, first.advance + last.advance,
            value_of(first, window), value_of(last, rest),
        };
    }
}

static bool build_tables(Tables *tables, const StoredTables *stored) {
    tables->stored = stored;
    if (!build_codes(tables->dc, &stored->dc, MAX_DC_BITS) || !build_codes(tables->ac, &stored->ac, 255)) return false;
    build_steps(tables->steps, tables->ac);
    build_pairs(tables->pairs, tables->ac);
    for (int at = 0; at < COEFFICIENTS; at++) tables->quantisation[ZIGZAG[at]] = stored->quantisation[at];
    return true;
}

// Reading blocks. Each function that returns a bool returns false for an invalid code.

// Copy the scan without the zero after each 0xFF. Return its length, or -1 if its first marker does not end the image.
static int64_t unescape(const uint8_t *scan, const uint8_t *end, uint8_t *data) {
    int64_t length = 0;
    for (const uint8_t *mark; (mark = memchr(scan, 0xFF, end - scan)) && mark + 1 < end; scan = mark + 2) {
        memcpy(data + length, scan, mark + 1 - scan);
        length += mark + 1 - scan;
        if (mark[1]) return mark[1] == 0xD9 ? length - 1 : -1;
    }
    return -1;
}

// Return the next bits to look up, and fill the window to 56 bits or more. No step takes so many of those that the
// lookup would have to wait for the filling.
static inline unsigned peek(Reader *reader) {
    unsigned bits = reader->window >> (64 - LOOKUP_BITS);
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
    reader->window |= (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? word : __builtin_bswap64(word)) >> reader->count;
    reader->next += (63 - reader->count) / 8;
    reader->count |= 56;
    return bits;
}

static inline void drop(Reader *reader, unsigned bits) {
    reader->window <<= bits;
    reader->count -= bits;
}

static inline Code next_code(Reader *reader, const Code *codes, const StoredCodes *stored) {
    Code code = codes[peek(reader)];
    return __builtin_expect(code.bits, 1) ? code : long_code(stored, reader->window);
}

// A block stores its first coefficient as a difference from that of the component's previous block.
static inline bool read_dc(Reader *reader, const Tables *tables, int *dc) {
    Code code = next_code(reader, tables->dc, &tables->stored->dc);
    if (code.bits) *dc += value_of(code, reader->window);
    drop(reader, code.bits);
    return code.bits;
}

// A full block has no end code, so near its end a lookup could run on into the next block. There, and for long codes,
// this function and the next take one code at a time.
static inline bool read_ac(Reader *reader, const Tables *tables, int16_t *block) {
    for (size_t at = 0;;) {
        Pair pair = tables->pairs[peek(reader)];
        if (__builtin_expect(!pair.bits || at + pair.first_advance >= LAST, 0)) {
            Code code = next_code(reader, tables->ac, &tables->stored->ac);
            if (!code.bits) return false;
            pair = lone(code, reader->window);
        }
        drop(reader, pair.bits);
        block[ZIGZAG[at + pair.first_advance]] = pair.first_value;
        if ((at += pair.advance) >= LAST) {
            block[LAST] = pair.last_value;
            return true;
        }
        block[ZIGZAG[at]] = pair.last_value;
    }
}

static inline bool skip_ac(Reader *reader, const Tables *tables) {
    for (int at = 0;;) {
        Step step = tables->steps[LOOKUPS + peek(reader)];
        if (__builtin_expect(step.bits && at + step.advance < LAST, 1)) {
            drop(reader, step.bits);
            at += step.advance;
            if (step.ends_block) return true;
        } else {
            Code code = next_code(reader, tables->ac, &tables->stored->ac);
            drop(reader, code.bits);
            if (!code.bits || (at += code.advance) >= LAST) return code.bits;
        }
    }
}

// From coefficients to pixels. The constants and roundings are those that libjpeg uses, or pixels would differ.

// Apply Loeffler's inverse DCT to each column, with 13 bits of fraction, and store the results as rows.
static inline void transform_columns(const int32_t *restrict in, int32_t *restrict out, int shift) {
    for (int column = 0; column < SIDE; column++, in++, out += SIDE) {
        int c0 = in[0], c1 = in[8], c2 = in[16], c3 = in[24], c4 = in[32], c5 = in[40], c6 = in[48], c7 = in[56];
        int half = 1 << (shift - 1), sum = (c0 + c4) * 8192 + half, difference = (c0 - c4) * 8192 + half;
        int c26 = (c2 + c6) * 4433, outer = c26 + c2 * 6270, inner = c26 - c6 * 15137;
        int all = (c1 + c3 + c5 + c7) * 9633, c17 = (c1 + c7) * 7373, c35 = (c3 + c5) * 20995;
        int c15 = all - (c1 + c5) * 3196, c37 = all - (c3 + c7) * 16069;
        int even[] = {sum + outer, difference + inner, difference - inner, sum - outer};
        int odd[] = {c1 * 12299 - c17 + c15, c3 * 25172 - c35 + c37, c5 * 16819 - c35 + c15, c7 * 2446 - c17 + c37};
        for (int at = 0; at < SIDE / 2; at++) {
            out[at] = (even[at] + odd[at]) >> shift;
            out[SIDE - 1 - at] = (even[at] - odd[at]) >> shift;
        }
    }
}

__attribute__((noinline))
static void store_block(const int16_t *block, const Tables *tables, uint8_t *corner, int64_t stride) {
    int32_t values[COEFFICIENTS], halfway[COEFFICIENTS];
    uint8_t samples[COEFFICIENTS];
    for (int at = 0; at < COEFFICIENTS; at++) values[at] = (int16_t)(block[at] * tables->quantisation[at]);
    transform_columns(values, halfway, 11);
    transform_columns(halfway, values, 18);
    for (int at = 0; at < COEFFICIENTS; at++) samples[at] = clamp(values[at] + 128, 0, 255);
    for (int row = 0; row < SIDE; row++) memcpy(corner + row * stride, samples + row * SIDE, SIDE);
}

// Double a row of chroma. Each pixel takes 3/4 of its own sample and 1/4 of the nearest other, along each axis.
static void upsample(const uint8_t *near, const uint8_t *far, int count, int rows_step, uint8_t *restrict out) {
    int left_half = rows_step == 2 ? 8 : 4, right_half = rows_step == 2 ? 7 : 8;
    out[0] = (4 * (3 * near[0] + far[0]) + left_half) / 16;
    for (int64_t at = 1; at < count; at++) {
        uint16_t left = 3 * near[at - 1] + far[at - 1], right = 3 * near[at] + far[at];
        out[2 * at - 1] = (uint16_t)(3 * left + right + right_half) / 16;
        out[2 * at] = (uint16_t)(3 * right + left + left_half) / 16;
    }
    out[2 * count - 1] = (4 * (3 * near[count - 1] + far[count - 1]) + right_half) / 16;
}

static void to_rgb(const uint8_t *luma, const uint8_t *blue, const uint8_t *red, int count, uint8_t *restrict out) {
    for (int64_t at = 0; at < count; at++) {
        int y = luma[at] * 65536 + 32768, cb = blue[at] - 128, cr = red[at] - 128;
        out[3 * at] = clamp((y + 91881 * cr) >> 16, 0, 255);
        out[3 * at + 1] = clamp((y - 22554 * cb - 46802 * cr) >> 16, 0, 255);
        out[3 * at + 2] = clamp((y + 116130 * cb) >> 16, 0, 255);
    }
}

// The whole crop.

typedef struct {
    Axis y, x;
    Units rows, columns;
    int components;
    const Tables *tables[MAX_COMPONENTS];
    Plane planes[MAX_COMPONENTS];
} Crop;

static Units units_along(Axis axis) {
    int unit = SIDE * axis.chroma_step, margin = axis.chroma_step - 1;  // Upsampling reads the next pixel's chroma.
    int start = clamp(axis.start - margin, 0, axis.size), stop = clamp(axis.stop + margin, 0, axis.size);
    return (Units){(axis.size + unit - 1) / unit, start / unit, (stop + unit - 1) / unit};
}

// `number` counts from the first needed unit.
static inline bool is_needed(Units units, int number) { return number >= 0 && number < units.stop - units.first; }

// Return how many chroma samples of the needed units lie inside the image.
static int chroma_samples(Axis axis, Units units) {
    return clamp((axis.size + axis.chroma_step - 1) / axis.chroma_step, 0, units.stop * SIDE) - units.first * SIDE;
}

// Return false for an invalid code, and for data that ends before or after the image does.
__attribute__((noinline))
static bool fill_planes(const Crop *crop, const uint8_t *data, int64_t length) {
    Reader reader = {data, 0, 0};
    peek(&reader);
    int dc[MAX_COMPONENTS] = {0}, across = crop->x.chroma_step, down = crop->y.chroma_step;
    int64_t bits_left = 0;
    // Most damage shows only at the end of the data. Read as far as jpeg.py does, to find as much of it.
    int rows = clamp((crop->y.stop + 1) / (SIDE * down) + 1, 0, crop->rows.count);
    for (int row = -crop->rows.first; row < rows - crop->rows.first; row++) {
        for (int column = -crop->columns.first; column < crop->columns.count - crop->columns.first; column++) {
            bool needed = is_needed(crop->rows, row) && is_needed(crop->columns, column);
            for (int number = 0; number < across * down + crop->components - 1; number++) {
                int component = number < across * down ? 0 : number - across * down + 1;
                const Tables *tables = crop->tables[component];
                if (!read_dc(&reader, tables, &dc[component])) return false;
                if (needed) {
                    int16_t block[COEFFICIENTS] = {dc[component]};
                    if (!read_ac(&reader, tables, block)) return false;
                    int y = component ? row : row * down + number / 2;
                    int x = component ? column : column * across + number % 2;
                    Plane plane = crop->planes[component];
                    store_block(block, tables, plane.samples + (y * plane.stride + x) * SIDE, plane.stride);
                } else if (!skip_ac(&reader, tables)) {
                    return false;
                }
                if ((bits_left = (data + length - reader.next) * 8 + reader.count) < 0) return false;
            }
        }
    }
    return rows < crop->rows.count || bits_left < 8;
}

// `scratch` holds two rows of luma.
static void write_pixels(const Crop *crop, uint8_t *scratch, uint8_t *out) {
    int down = crop->y.chroma_step, width = crop->x.stop - crop->x.start;
    int top = crop->rows.first * SIDE * down, left = crop->x.start - crop->columns.first * SIDE * crop->x.chroma_step;
    int rows = chroma_samples(crop->y, crop->rows), columns = chroma_samples(crop->x, crop->columns);
    Plane luma = crop->planes[0];
    memset(scratch, 128, 2 * luma.stride);  // This is a grey image's chroma.
    for (int y = crop->y.start - top; y < crop->y.stop - top; y++, out += 3 * width) {
        const uint8_t *chroma[] = {scratch, scratch + luma.stride};
        int near = y / down, far = down == 1 ? near : clamp(y % 2 ? near + 1 : near - 1, 0, rows - 1);
        for (int at = 0; at < crop->components - 1; at++) {
            Plane plane = crop->planes[at + 1];
            const uint8_t *near_row = plane.samples + near * plane.stride;
            const uint8_t *far_row = plane.samples + far * plane.stride;
            if (crop->x.chroma_step == 1) chroma[at] = near_row;
            else upsample(near_row, far_row, columns, down, scratch + at * luma.stride);
        }
        to_rgb(luma.samples + y * luma.stride + left, chroma[0] + left, chroma[1] + left, width, out);
    }
}

// Write the crop to `out` as RGB. Return false if anything about the scan is unusual.
bool decode_crop(
    const uint8_t *scan, int64_t length, int components, const StoredTables *stored, const Axis *axes, uint8_t *out
) {
    Crop crop = {axes[0], axes[1], units_along(axes[0]), units_along(axes[1]), components, {0}, {{0}}};
    Tables tables[MAX_COMPONENTS];
    for (int at = 0; at < components; at++) {
        bool is_shared = at > 0 && memcmp(&stored[at], &stored[at - 1], sizeof *stored) == 0;
        if (!is_shared && !build_tables(&tables[at], &stored[at])) return false;
        crop.tables[at] = is_shared ? crop.tables[at - 1] : &tables[at];
    }
    int64_t height = (crop.rows.stop - crop.rows.first) * SIDE, width = (crop.columns.stop - crop.columns.first) * SIDE;
    int64_t luma_width = width * crop.x.chroma_step, luma_size = height * crop.y.chroma_step * luma_width;
    uint8_t *data = malloc(length + PADDING), *samples = malloc(luma_size + 2 * height * width + 2 * luma_width);
    bool decoded = data && samples && (length = unescape(scan, scan + length, data)) >= 0;
    if (decoded) {
        memset(data + length, 0, PADDING);
        crop.planes[0] = (Plane){samples, luma_width};
        crop.planes[1] = (Plane){samples + luma_size, width};
        crop.planes[2] = (Plane){samples + luma_size + height * width, width};
        decoded = fill_planes(&crop, data, length);
    }
    if (decoded) write_pixels(&crop, samples + luma_size + 2 * height * width, out);
    free(data);
    free(samples);
    return decoded;
}
