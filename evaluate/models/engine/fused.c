/* All steps of Int8Product in one call. Each rounds as it does in torch, so the results are the same.
 *
 * The compiler's options choose the instructions: AVX2, AVX-512, that with VNNI, or with bfloat16 too.
 */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX512BW__
enum { LANES = 16, TILE = 8 }; /* numbers in a register, and rows whose sums fit the registers */
#else
enum { LANES = 8, TILE = 4 };
#endif

enum {
    PANEL = 2 * LANES, /* output channels whose weights lie together, four input channels at a time */
    CACHED = 1 << 17,  /* bytes of rows that stay in the cache while the weights pass by */
    AHEAD = 1024,      /* bytes by which weights are fetched before they are needed */
};

typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

/* As _Layer in fused.py. */
struct layer {
    int64_t inputs, outputs, rounds_half_up;
    const float *balance;
    const floats *rotation;
    const float *scales, *bias;
    const int8_t *weights;
    const int32_t *offsets;
};

/* Four bytes, in every lane. */
static inline ints broadcast(const void *source) {
    int32_t four;
    memcpy(&four, source, sizeof four);
    return four + (ints){0};
}

static inline floats multiply_add(floats a, float b, floats c) {
#ifdef __AVX512BW__
    return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c);
#else
    return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c);
#endif
}

/* Each lane gains the products of its four unsigned bytes with its four signed weights. */
static inline ints add_products(ints sums, ints bytes, ints weights) {
#if defined __AVX512VNNI__
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)bytes, (__m512i)weights);
#elif defined __AVX512BW__
    return sums + (ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)bytes, (__m512i)weights), _mm512_set1_epi16(1));
#else
    return sums + (ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)bytes, (__m256i)weights), _mm256_set1_epi16(1));
#endif
}

static inline int to_byte(float value, int half_up) {
#ifdef __AVX512VNNI__
    return (int)rintf(value) + 128;
#else
    return half_up ? value + 128.5f : rintf(value + 128);
#endif
}

#ifdef __AVX512BF16__

enum { BLOCK = 64 }; /* input channels that are rotated together */

/* In bfloat16, where each lane of the matrix holds the entries of two neighbouring input channels. */
static inline void rotate(const floats *matrix, const float *block, floats *rotated) {
    uint16_t short_block[BLOCK];
    for (int i = 0; i < BLOCK; i += LANES)
        _mm256_storeu_epi16(short_block + i, (__m256i)_mm512_cvtneps_pbh(*(const floats *)(block + i)));
    floats sums[BLOCK / LANES] = {0};
    for (int i = 0; i < BLOCK; i += 2)
        for (int j = 0; j < BLOCK / LANES; j++)
            sums[j] = _mm512_dpbf16_ps(sums[j], (__m512bh)broadcast(short_block + i), (__m512bh)*matrix++);
    for (int j = 0; j < BLOCK / LANES; j++)
        rotated[j] = (floats)((ints)_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(sums[j])) << 16);
}

#else

enum { BLOCK = 32 };

static inline void rotate(const floats *matrix, const float *block, floats *rotated) {
    floats sums[BLOCK / LANES] = {0};
    for (int i = 0; i < BLOCK; i++)
        for (int j = 0; j < BLOCK / LANES; j++) sums[j] = multiply_add(*matrix++, block[i], sums[j]);
    for (int j = 0; j < BLOCK / LANES; j++) rotated[j] = sums[j];
}

#endif

/* Balances, rotates and rounds one row to bytes, in which 128 stands for zero. Returns its scale. */
static float quantize(const struct layer *layer, const float *row, uint8_t *restrict bytes) {
    const int64_t inputs = layer->inputs, half_up = layer->rounds_half_up;
    float balanced[inputs], rotated[inputs], largest = 1e-12f;
    for (int64_t i = 0; i < inputs; i++) balanced[i] = row[i] * layer->balance[i];
    for (int64_t i = 0; i < inputs; i += BLOCK) rotate(layer->rotation, balanced + i, (floats *)(rotated + i));
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < inputs; i++) largest = fabsf(rotated[i]) > largest ? fabsf(rotated[i]) : largest;
    const float scale = largest / 127;
    for (int64_t i = 0; i < inputs; i++) bytes[i] = to_byte(rotated[i] / scale, half_up);
    return scale;
}

/* The panel of outputs from `first`, for `count` rows. Inlined with a constant count, its sums stay in registers. */
static inline __attribute__((always_inline)) void multiply(
    const struct layer *layer, int64_t first, int count, const uint8_t *bytes, const float *scales, float *y
) {
    const int64_t inputs = layer->inputs;
    const ints *weights = (const ints *)(layer->weights + first * inputs);
    ints sums[TILE][2] = {0};
    for (int64_t i = 0; i < inputs; i += 4, weights += 2) {
        for (int line = 0; line < 4 * PANEL; line += 64) __builtin_prefetch((const char *)weights + AHEAD + line);
        for (int row = 0; row < count; row++)
            for (int half = 0; half < 2; half++) {
                sums[row][half] = add_products(sums[row][half], broadcast(bytes + row * inputs + i), weights[half]);
                __asm__("" : "+v"(sums[row][half])); /* else gcc reorders the loop, and loses a sixth of its speed */
            }
    }
#pragma GCC unroll 8
    for (int row = 0; row < count; row++)
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const int64_t output = first + LANES * half;
            ints sum = sums[row][half] - *(const ints *)(layer->offsets + output);
            floats value = __builtin_convertvector(sum, floats) * *(const floats *)(layer->scales + output);
            if (layer->bias)
                value = multiply_add(value, scales[row], *(const floats *)(layer->bias + output));
            else
                value *= scales[row];
            *(floats *)(y + row * layer->outputs + output) = value;
        }
}

void product(const struct layer *layer, const float *x, float *y, int64_t rows, int64_t threads) {
    const int64_t inputs = layer->inputs, outputs = layer->outputs;
    const int64_t step = (CACHED / inputs / TILE + 1) * TILE;
    uint8_t bytes[step * inputs];
    float scales[step];
#pragma omp parallel num_threads(threads)
    for (int64_t start = 0; start < rows; start += step) {
        const int64_t count = rows - start < step ? rows - start : step;
#pragma omp for
        for (int64_t row = 0; row < count; row++)
            scales[row] = quantize(layer, x + (start + row) * inputs, bytes + row * inputs);
#pragma omp for schedule(guided, 2)
        for (int64_t first = 0; first < outputs; first += PANEL)
            for (int64_t row = 0; row < count; row += TILE) {
                const uint8_t *tile = bytes + row * inputs;
                float *results = y + (start + row) * outputs;
                switch (count - row < TILE ? count - row : TILE) {
#define ROWS(n) case n: if (n <= TILE) multiply(layer, first, n, tile, scales + row, results); break;
                    ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8)
                }
            }
    }
}
