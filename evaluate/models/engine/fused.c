/* All steps of Int8Product on AVX2, in one call. Each rounds as it does in torch, so the results are the same. */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

enum {
    BLOCK = 32,       /* input channels that are rotated together */
    PANEL = 16,       /* output channels whose weights lie together, four input channels at a time */
    TILE = 4,         /* rows whose sums fit the registers */
    CACHED = 1 << 17, /* bytes of rows that stay in the cache while the weights pass by */
    AHEAD = 1024,     /* bytes by which weights are fetched before they are needed */
};

/* As _Layer in fused.py. */
struct layer {
    int64_t inputs, outputs, rounds_half_up;
    const float *balance, *rotation, *scales, *bias;
    const int8_t *weights;
    const int32_t *offsets;
};

/* Balances, rotates and rounds one row to bytes, in which 128 stands for zero. Returns its scale. */
static float quantize(const struct layer *layer, const float *row, uint8_t *restrict bytes) {
    const int64_t inputs = layer->inputs;
    float balanced[inputs], rotated[inputs], largest = 1e-12f;
    for (int64_t i = 0; i < inputs; i++) balanced[i] = row[i] * layer->balance[i];
    for (int64_t start = 0; start < inputs; start += BLOCK) {
        __m256 sums[BLOCK / 8] = {0};
        for (int i = 0; i < BLOCK; i++)
            for (int j = 0; j < BLOCK / 8; j++) {
                __m256 entries = _mm256_loadu_ps(layer->rotation + i * BLOCK + 8 * j);
                sums[j] = _mm256_fmadd_ps(_mm256_set1_ps(balanced[start + i]), entries, sums[j]);
            }
        for (int j = 0; j < BLOCK / 8; j++) _mm256_storeu_ps(rotated + start + 8 * j, sums[j]);
    }
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < inputs; i++) largest = fabsf(rotated[i]) > largest ? fabsf(rotated[i]) : largest;
    const float scale = largest / 127;
    if (layer->rounds_half_up)
        for (int64_t i = 0; i < inputs; i++) bytes[i] = (int)(rotated[i] / scale + 128.5f);
    else
        for (int64_t i = 0; i < inputs; i++) bytes[i] = (int)rintf(rotated[i] / scale + 128);
    return scale;
}

/* The panel of outputs from `first`, for `count` rows. Inlined with a constant count, its sums stay in registers. */
static inline __attribute__((always_inline)) void multiply(
    const struct layer *layer, int64_t first, int count, const uint8_t *bytes, const float *scales, float *y
) {
    const int64_t inputs = layer->inputs;
    const __m256i_u *weights = (const __m256i_u *)(layer->weights + first * inputs);
    __m256i sums[TILE][2] = {0};
    for (int64_t i = 0; i < inputs; i += 4, weights += 2) {
        __builtin_prefetch((const char *)weights + AHEAD);
        for (int row = 0; row < count; row++) {
            int32_t four;
            memcpy(&four, bytes + row * inputs + i, sizeof four);
            for (int half = 0; half < 2; half++) {
                __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi32(four), weights[half]);
                sums[row][half] = _mm256_add_epi32(sums[row][half], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                __asm__("" : "+x"(sums[row][half])); /* else gcc reorders the loop, and loses a sixth of its speed */
            }
        }
    }
    for (int row = 0; row < count; row++)
        for (int half = 0; half < 2; half++) {
            const int64_t output = first + 8 * half;
            __m256i sum = _mm256_sub_epi32(sums[row][half], *(const __m256i_u *)(layer->offsets + output));
            __m256 value = _mm256_mul_ps(_mm256_cvtepi32_ps(sum), _mm256_loadu_ps(layer->scales + output));
            if (layer->bias)
                value = _mm256_fmadd_ps(value, _mm256_set1_ps(scales[row]), _mm256_loadu_ps(layer->bias + output));
            else
                value = _mm256_mul_ps(value, _mm256_set1_ps(scales[row]));
            _mm256_storeu_ps(y + row * layer->outputs + output, value);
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
                switch (count - row) {
                case 1: multiply(layer, first, 1, tile, scales + row, results); break;
                case 2: multiply(layer, first, 2, tile, scales + row, results); break;
                case 3: multiply(layer, first, 3, tile, scales + row, results); break;
                default: multiply(layer, first, TILE, tile, scales + row, results);
                }
            }
    }
}
