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
    BATCH = 16,  // This many blocks become pixels together.
    PADDING = 512,  // A block has under 256 bytes, so the end of the data is checked only once for each.
    IS_BIG_ENDIAN = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__,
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
    StoredCodes stored_dc, stored_ac;
    Code dc[LOOKUPS], ac[LOOKUPS];
    Pair pairs[LOOKUPS];      // The first two AC coefficients, if they lie within the lookup.
    Step steps[2 * LOOKUPS];  // steps[2^n + bits] passes all the AC codes that lie within those n bits.
    // Copies of the `bits` of the pairs and the widest steps. Each lookup waits for them, so they lie close.
    uint8_t pair_bits[LOOKUPS], step_bits[LOOKUPS];
} Tables;

typedef struct { const uint8_t *next; uint64_t window; unsigned count; } Reader;  // The window's top bits come next.
typedef struct { int count, first, stop; } Units;  // Along one axis: all units, and those that the crop needs.
typedef struct { uint8_t *samples; int64_t stride; } Plane;  // One component of the units that the crop needs.

// Blocks of one component. The blocks are the last index, so that vector instructions work on all of them at once.
typedef struct {
    int16_t coefficients[COEFFICIENTS][BATCH];  // In the order of the scan, like the quantisation table.
    const uint8_t *quantisation;
    uint8_t *corners[BATCH];  // Where each block lies in its plane.
    int count;
} Batch;

// Where each coefficient of a block comes in the scan.
static const uint8_t ZIGZAG[SIDE][SIDE] = {
    { 0,  1,  5,  6, 14, 15, 27, 28},
    { 2,  4,  7, 13, 16, 26, 29, 42},
    { 3,  8, 12, 17, 25, 30, 41, 43},
    { 9, 11, 18, 24, 31, 40, 44, 53},
    {10, 19, 23, 32, 39, 45, 52, 54},
    {20, 22, 33, 38, 46, 51, 55, 60},
    {21, 34, 37, 47, 50, 56, 59, 61},
    {35, 36, 48, 49, 57, 58, 62, 63},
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

static bool has_codes(const Tables *tables, const StoredTables *stored) {
    return !memcmp(&tables->stored_dc, &stored->dc, sizeof stored->dc)
        && !memcmp(&tables->stored_ac, &stored->ac, sizeof stored->ac);
}

// Invalid codes leave the tables all zero, which is also what no codes at all would give.
static bool build_tables(Tables *tables, const StoredTables *stored) {
    if (!build_codes(tables->dc, &stored->dc, MAX_DC_BITS) || !build_codes(tables->ac, &stored->ac, 255)) {
        memset(tables, 0, sizeof *tables);
        return false;
    }
    tables->stored_dc = stored->dc;
    tables->stored_ac = stored->ac;
    build_steps(tables->steps, tables->ac);
    build_pairs(tables->pairs, tables->ac);
    for (int at = 0; at < LOOKUPS; at++) {
        tables->pair_bits[at] = tables->pairs[at].bits;
        tables->step_bits[at] = tables->steps[LOOKUPS + at].bits;
    }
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
    reader->window |= (IS_BIG_ENDIAN ? word : __builtin_bswap64(word)) >> reader->count;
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
    Code code = next_code(reader, tables->dc, &tables->stored_dc);
    if (code.bits) *dc += value_of(code, reader->window);
    drop(reader, code.bits);
    return code.bits;
}

// A full block has no end code, so near its end a lookup could run on into the next block. There, and for long codes,
// this function and the next take one code at a time. `block` points into a batch.
static inline bool read_ac(Reader *reader, const Tables *tables, int16_t *block) {
    for (size_t at = 0;;) {
        size_t next = peek(reader);
        Pair pair = tables->pairs[next];
        pair.bits = tables->pair_bits[next];
        if (__builtin_expect(!pair.bits || at + pair.first_advance >= LAST, 0)) {
            Code code = next_code(reader, tables->ac, &tables->stored_ac);
            if (!code.bits) return false;
            pair = lone(code, reader->window);
        }
        drop(reader, pair.bits);
        block[(at + pair.first_advance) * BATCH] = pair.first_value;
        if ((at += pair.advance) >= LAST) {
            block[LAST * BATCH] = pair.last_value;
            return true;
        }
        block[at * BATCH] = pair.last_value;
    }
}

static inline bool skip_ac(Reader *reader, const Tables *tables) {
    for (int at = 0;;) {
        size_t next = peek(reader);
        Step step = tables->steps[LOOKUPS + next];
        step.bits = tables->step_bits[next];
        if (__builtin_expect(step.bits && at + step.advance < LAST, 1)) {
            drop(reader, step.bits);
            at += step.advance;
            if (step.ends_block) return true;
        } else {
            Code code = next_code(reader, tables->ac, &tables->stored_ac);
            drop(reader, code.bits);
            if (!code.bits || (at += code.advance) >= LAST) return code.bits;
        }
    }
}

// From coefficients to pixels. The constants and roundings are those that libjpeg uses, or pixels would differ.

// Apply Loeffler's inverse DCT to a column or a row, with 13 bits of fraction.
static inline void transform(int32_t *line, int shift) {
    int c0 = line[0], c1 = line[1], c2 = line[2], c3 = line[3], c4 = line[4], c5 = line[5], c6 = line[6], c7 = line[7];
    int half = 1 << (shift - 1), sum = (c0 + c4) * 8192 + half, difference = (c0 - c4) * 8192 + half;
    int c26 = (c2 + c6) * 4433, outer = c26 + c2 * 6270, inner = c26 - c6 * 15137;
    int all = (c1 + c3 + c5 + c7) * 9633, c17 = (c1 + c7) * 7373, c35 = (c3 + c5) * 20995;
    int c15 = all - (c1 + c5) * 3196, c37 = all - (c3 + c7) * 16069;
    int even[] = {sum + outer, difference + inner, difference - inner, sum - outer};
    int odd[] = {c1 * 12299 - c17 + c15, c3 * 25172 - c35 + c37, c5 * 16819 - c35 + c15, c7 * 2446 - c17 + c37};
    for (int at = 0; at < SIDE / 2; at++) {
        line[at] = (even[at] + odd[at]) >> shift;
        line[SIDE - 1 - at] = (even[at] - odd[at]) >> shift;
    }
}

// Return a word whose bytes are four samples. Compilers vectorise this far better than four stores of a byte.
static inline uint32_t four_samples(const int32_t *values) {
    uint32_t word = 0;
    for (int at = 0; at < 4; at++) {
        word |= (uint32_t)clamp(values[at] + 128, 0, 255) << 8 * (IS_BIG_ENDIAN ? 3 - at : at);
    }
    return word;
}

// Write the blocks' samples to their plane, and empty the batch.
__attribute__((noinline))
static void store_batch(Batch *batch, int64_t stride) {
    int32_t halfway[SIDE][SIDE][BATCH];
    uint32_t samples[SIDE][BATCH][2];
    for (int x = 0; x < SIDE; x++) {
        for (int block = 0; block < BATCH; block++) {
            int32_t line[SIDE];
            for (int y = 0; y < SIDE; y++) {
                line[y] = (int16_t)(batch->coefficients[ZIGZAG[y][x]][block] * batch->quantisation[ZIGZAG[y][x]]);
            }
            transform(line, 11);
            for (int y = 0; y < SIDE; y++) halfway[y][x][block] = line[y];
        }
    }
    for (int y = 0; y < SIDE; y++) {
        for (int block = 0; block < BATCH; block++) {
            int32_t line[SIDE];
            for (int x = 0; x < SIDE; x++) line[x] = halfway[y][x][block];
            transform(line, 18);
            samples[y][block][0] = four_samples(line);
            samples[y][block][1] = four_samples(line + 4);
        }
    }
    for (int block = 0; block < batch->count; block++) {
        uint8_t *corner = batch->corners[block];
        for (int y = 0; y < SIDE; y++) memcpy(corner + y * stride, samples[y][block], SIDE);
    }
    memset(batch->coefficients, 0, sizeof batch->coefficients);
    batch->count = 0;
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

// Return (cb * blue + cr * red) / 65536, rounded. With each factor split into its two bytes, 16 bits hold every sum.
static inline int16_t mix(int16_t cb, int blue, int16_t cr, int red) {
    int16_t high = cb * (blue / 256) + cr * (red / 256), low = cb * (blue % 256) + cr * (red % 256);
    return (int16_t)(high + (low >> 8) + 128) >> 8;
}

// Unlike `clamp`, this keeps the vectors at 16 bits.
static inline uint8_t to_byte(int16_t value) {
    value = value < 0 ? 0 : value;
    return value > 255 ? 255 : value;
}

static void to_rgb(const uint8_t *luma, const uint8_t *blue, const uint8_t *red, int count, uint8_t *restrict out) {
    for (int64_t at = 0; at < count; at++) {
        int16_t y = luma[at], cb = blue[at] - 128, cr = red[at] - 128;
        out[3 * at] = to_byte(y + cr + mix(cb, 0, cr, 26345));
        out[3 * at + 1] = to_byte(y - cr + mix(cb, -22554, cr, 18734));
        out[3 * at + 2] = to_byte(y + 2 * cb + mix(cb, -14942, cr, 0));
    }
}

// The whole crop.

typedef struct {
    Axis y, x;
    Units rows, columns;
    int components;
    const Tables *tables[MAX_COMPONENTS];
    Plane planes[MAX_COMPONENTS];
    Batch batches[MAX_COMPONENTS];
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
static bool fill_planes(Crop *crop, const uint8_t *data, int64_t length) {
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
                    Batch *batch = &crop->batches[component];
                    batch->coefficients[0][batch->count] = dc[component];
                    if (!read_ac(&reader, tables, &batch->coefficients[0][batch->count])) return false;
                    int y = component ? row : row * down + number / 2;
                    int x = component ? column : column * across + number % 2;
                    Plane plane = crop->planes[component];
                    batch->corners[batch->count++] = plane.samples + (y * plane.stride + x) * SIDE;
                    if (batch->count == BATCH) store_batch(batch, plane.stride);
                } else if (!skip_ac(&reader, tables)) {
                    return false;
                }
                if ((bits_left = (data + length - reader.next) * 8 + reader.count) < 0) return false;
            }
        }
    }
    for (int at = 0; at < crop->components; at++) store_batch(&crop->batches[at], crop->planes[at].stride);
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

// Return false if a table is invalid. Each thread keeps its last tables, since many files have the standard's codes.
static bool attach_tables(Crop *crop, const StoredTables *stored) {
    static _Thread_local Tables kept[MAX_COMPONENTS];
    for (int at = 0; at < crop->components; at++) {
        bool is_shared = at > 0 && has_codes(crop->tables[at - 1], &stored[at]);
        if (!is_shared && !has_codes(&kept[at], &stored[at]) && !build_tables(&kept[at], &stored[at])) return false;
        crop->tables[at] = is_shared ? crop->tables[at - 1] : &kept[at];
        crop->batches[at].quantisation = stored[at].quantisation;
    }
    return true;
}

// Write the crop to `out` as RGB. Return false if anything about the scan is unusual.
bool decode_crop(
    const uint8_t *file, int64_t scan_at, int64_t size, int components, const StoredTables *stored, const Axis *axes,
    uint8_t *out
) {
    int64_t length = size - scan_at;
    Crop crop = {axes[0], axes[1], units_along(axes[0]), units_along(axes[1]), .components = components};
    if (!attach_tables(&crop, stored)) return false;
    int64_t height = (crop.rows.stop - crop.rows.first) * SIDE, width = (crop.columns.stop - crop.columns.first) * SIDE;
    int64_t luma_width = width * crop.x.chroma_step, luma_size = height * crop.y.chroma_step * luma_width;
    uint8_t *data = malloc(length + PADDING), *samples = malloc(luma_size + 2 * height * width + 2 * luma_width);
    bool decoded = data && samples && (length = unescape(file + scan_at, file + size, data)) >= 0;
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
