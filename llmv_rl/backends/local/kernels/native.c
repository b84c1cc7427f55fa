// Attention, norms and rotary embeddings for x86-64. native.py compiles this for the CPU at hand.
// Tensors are contiguous and hold float32 or, with -DBFLOAT16, bfloat16. Sums are float32 in both.

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
enum { WIDTH = 16 };
#else
enum { WIDTH = 8 };
#endif
// Attention's products run in tiles of ROWS x VECTORS sums, which fit AVX2's 16 registers. A lane is one query head.
enum { ROWS = 4, VECTORS = 3, LANES = VECTORS * WIDTH, KEYS_AT_ONCE = 64 };
const int lanes = LANES;

// A word is what a lane multiplies in one instruction: a float32, or two bfloat16.
typedef uint32_t word __attribute__((may_alias));
typedef uint32_t words __attribute__((vector_size(4 * WIDTH)));
typedef int32_t ints __attribute__((vector_size(4 * WIDTH)));
typedef float floats __attribute__((vector_size(4 * WIDTH)));

#ifdef BFLOAT16
typedef uint16_t number;
static inline words narrow(floats x) { return ((words)x + 0x7FFF + ((words)x >> 16 & 1)) >> 16; }
static inline floats add_product(floats sum, words a, words b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
typedef uint32_t number;
static inline words narrow(floats x) { return (words)x; }
static inline floats add_product(floats sum, words a, words b) { return sum + (floats)a * (floats)b; }
#endif
enum { PER_WORD = 4 / sizeof(number), SPARE_BITS = 32 - 8 * sizeof(number) };
typedef number numbers __attribute__((vector_size(sizeof(number) * WIDTH), aligned(1), may_alias));

// `left` numbers remain in the row. Lanes past them load as 0 and are not stored.
static inline floats load(const number *from, int64_t left) {
    number padded[WIDTH];
    if (left < WIDTH) from = memcpy(memset(padded, 0, sizeof padded), from, left * sizeof(number));
    return (floats)(__builtin_convertvector(*(numbers *)from, words) << SPARE_BITS);
}

static inline void store(number *to, int64_t left, floats x) {
    number padded[WIDTH];
    *(numbers *)(left < WIDTH ? padded : to) = __builtin_convertvector(narrow(x), numbers);
    if (left < WIDTH) memcpy(to, padded, left * sizeof(number));
}

static inline floats all(float x) { return x - (floats){0}; }
static inline floats choose(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }

// e^x for x <= 0. It is exactly 0 well before products would turn denormal, which is slow, and it keeps a NaN.
static inline floats exponential(floats x) {
    const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    floats shifted = x * (float)M_LOG2E + rounder, r = x - (shifted - rounder) * (float)M_LN2;
    floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return choose(x < -60, all(0), series * (floats)(((words)shifted + 127) << 23));
}

void normalize(int threads, const number *states, const number *weight, number *outputs, int64_t rows, int64_t width,
               double epsilon) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const number *state = states + row * width;
        number *output = outputs + row * width;
        floats squares = {0};
        for (int i = 0; i < width; i += WIDTH) squares += load(state + i, width - i) * load(state + i, width - i);
        float total = 0;
        for (int lane = 0; lane < WIDTH; lane++) total += squares[lane];
        float factor = 1 / sqrtf(total / width + epsilon);
        for (int i = 0; i < width; i += WIDTH)
            store(output + i, width - i, load(state + i, width - i) * factor * load(weight + i, width - i));
    }
}

void rotate(int threads, number *states, const number *cosines, const number *sines, int64_t tokens, int64_t heads,
            int64_t half) {
#pragma omp parallel for num_threads(threads)
    for (int64_t token = 0; token < tokens; token++)
        for (int i = 0; i < half; i += WIDTH) {
            floats cos = load(cosines + token * half + i, half - i), sin = load(sines + token * half + i, half - i);
            for (int head = 0; head < heads; head++) {
                number *state = states + (token * heads + head) * 2 * half + i;
                floats low = load(state, half - i), high = load(state + half, half - i);
                store(state, half - i, low * cos - high * sin);
                store(state + half, half - i, high * cos + low * sin);
            }
        }
}

// sums[row] becomes the sum over i < count of rows[row][i * step] . columns[i], plus what it held times any `decay`.
static inline void multiply(floats sums[ROWS][VECTORS], const floats *decay, const word *rows[ROWS], int step,
                            words columns[][VECTORS], int count) {
    floats tile[ROWS][VECTORS] = {0};
    if (decay)
        for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < VECTORS; v++) tile[row][v] = sums[row][v] * decay[v];
    for (int i = 0; i < count; i++) {
        words column[VECTORS];
        for (int v = 0; v < VECTORS; v++) {
            column[v] = columns[i][v];
            __asm__("" : "+v"(column[v]));  // Keeps it in a register; GCC would load it again for each row.
        }
        for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < VECTORS; v++)
                tile[row][v] = add_product(tile[row][v], (words){0} + rows[row][i * step], column[v]);
    }
    for (int row = 0; row < ROWS; row++)
        for (int v = 0; v < VECTORS; v++) sums[row][v] = tile[row][v];
}

// The softmax so far, for each lane: its largest logit, the one that its weights are relative to, and their total.
typedef struct { floats peak[VECTORS], base[VECTORS], total[VECTORS]; } Softmax;

// Takes in more keys. `decay` is what earlier weights are now to be multiplied by.
static inline void weigh(Softmax *softmax, floats logits[][VECTORS], int count, words weights[][VECTORS],
                         floats *decay) {
    for (int v = 0; v < VECTORS; v++) {
        floats peak = softmax->peak[v], total = {0};
        for (int k = 0; k < count; k += PER_WORD) {
            words packed = {0};
            for (int part = 0; part < PER_WORD; part++) {
                floats weight = exponential(logits[k + part][v] - peak);
                total += weight, packed |= narrow(weight) << 16 * part;
            }
            weights[k / PER_WORD][v] = packed;
        }
        decay[v] = exponential(softmax->base[v] - peak);
        softmax->base[v] = peak, softmax->total[v] = softmax->total[v] * decay[v] + total;
    }
}

// A running softmax over each block's keys; plain.py says what the arrays mean. With the queries across the lanes,
// keys are read where they lie and the softmax needs no sum across a vector.
// A block's queries times `group` must fit LANES, and `size` must be a multiple of ROWS.
void attend(int threads, const number *queries, const number *keys, const number *values, number *outputs,
            const int32_t *bounds, const int32_t *rows, const int32_t *firsts, const int32_t *stops,
            const int32_t *horizons, const int32_t *depths, int64_t tokens, int64_t block_size, int64_t key_heads,
            int64_t group, int64_t size, double scale) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t key_head = 0; key_head < key_heads; key_head++)
        for (int64_t block = 0; block < (tokens + block_size - 1) / block_size; block++) {
            int64_t query_at[LANES], rest = tokens - block * block_size;
            int live = (rest < block_size ? rest : block_size) * group;
            ints token[VECTORS], depth[VECTORS];
            words query[size / PER_WORD][VECTORS];
            for (int lane = 0; lane < LANES; lane++) {
                int source = lane < live ? lane : live - 1;  // Spare lanes repeat the last query, and are not stored.
                int index = block * block_size + source / group;
                ((word *)token)[lane] = index, ((word *)depth)[lane] = depths[index];
                query_at[lane] = ((index * key_heads + key_head) * group + source % group) * size;
                const word *own = (word *)(queries + query_at[lane]);
                for (int i = 0; i < size / PER_WORD; i++) ((word *)query[i])[lane] = own[i];
            }
            floats mixed[size][VECTORS];
            memset(mixed, 0, sizeof mixed);
            Softmax softmax = {0};
            // Finite, so that a query which sees none of the first keys gets weights of 0 and not NaN.
            for (int v = 0; v < VECTORS; v++) softmax.peak[v] = softmax.base[v] = all(-1e30f);

            for (int start = bounds[block], end = bounds[block + 1]; start < end; start += KEYS_AT_ONCE) {
                // Entries past the end repeat the last key, and no query sees them.
                int count = end - start < KEYS_AT_ONCE ? (end - start + ROWS - 1) / ROWS * ROWS : KEYS_AT_ONCE;
                int64_t key_at[KEYS_AT_ONCE];
                for (int k = 0; k < count; k++)
                    key_at[k] = (rows[start + k < end ? start + k : end - 1] * key_heads + key_head) * size;

                floats logits[KEYS_AT_ONCE][VECTORS], decay[VECTORS];
                const word *tile[ROWS];
                for (int k = 0; k < count; k += ROWS) {
                    for (int row = 0; row < ROWS; row++) tile[row] = (word *)(keys + key_at[k + row]);
                    multiply(logits + k, NULL, tile, 1, query, size / PER_WORD);
                }
                for (int k = 0; k < count; k++) {
                    int entry = start + k < end ? start + k : end - 1;
                    int32_t first = firsts[entry], stop = start + k < end ? stops[entry] : 0;
                    int32_t horizon = horizons ? horizons[entry] : INT32_MAX;
                    for (int v = 0; v < VECTORS; v++) {
                        ints visible = (first <= token[v]) & (token[v] < stop) & (depth[v] < horizon);
                        floats logit = logits[k][v] = choose(visible, logits[k][v] * (float)scale, all(-INFINITY));
                        softmax.peak[v] = choose(logit > softmax.peak[v], logit, softmax.peak[v]);
                    }
                }

                // The second product sums over keys, so there a word holds neighbouring keys.
                words weights[KEYS_AT_ONCE / PER_WORD][VECTORS];
                word value[KEYS_AT_ONCE / PER_WORD][size];
                weigh(&softmax, logits, count, weights, decay);
                for (int k = 0; k < count; k += PER_WORD) {
                    const number *low = values + key_at[k], *high = values + key_at[k + PER_WORD - 1];
#pragma omp simd
                    for (int i = 0; i < size; i++) value[k / PER_WORD][i] = low[i] | (word)high[i] << SPARE_BITS;
                }
                for (int i = 0; i < size; i += ROWS) {
                    for (int row = 0; row < ROWS; row++) tile[row] = &value[0][i + row];
                    multiply(mixed + i, decay, tile, size, weights, count / PER_WORD);
                }
            }

            for (int i = 0; i < size; i++)
                for (int v = 0; v < VECTORS; v++) mixed[i][v] = (floats)narrow(mixed[i][v] / softmax.total[v]);
            for (int i = 0; i < size; i++)
                for (int lane = 0; lane < live; lane++) outputs[query_at[lane] + i] = ((word *)mixed[i])[lane];
        }
}
