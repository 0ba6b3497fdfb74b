#include "data.h"

#include <stdlib.h>
#include <string.h>

#include "check.h"

/* Knuth's linear congruential generator, whose high bits are the good ones. */
static uint64_t advance(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return *seed;
}

int64_t below(uint64_t *seed, int64_t bound)
{
    return (int64_t)(advance(seed) >> 24U) % bound;
}

void *zeros(int64_t size)
{
    void *data = calloc(size > 0 ? (size_t)size : 1, 1);
    CHECK(data != NULL);
    return data;
}

void *random_bytes(uint64_t seed, int64_t size)
{
    unsigned char *data = zeros(size);
    for (int64_t at = 0; at < size; at += (int64_t)sizeof seed) {
        uint64_t word = advance(&seed);
        word ^= word >> 32U;
        if (size - at >= (int64_t)sizeof word) {
            memcpy(data + at, &word, sizeof word);
        } else {
            memcpy(data + at, &word, (size_t)(size - at));
        }
    }
    return data;
}

bool same(const void *a, const void *b, int64_t size)
{
    return memcmp(a, b, (size_t)size) == 0;
}

bool are_zeros(const void *data, int64_t size)
{
    const unsigned char *bytes = data;
    return size == 0 || (bytes[0] == 0 && same(bytes, bytes + 1, size - 1));
}

int32_t *multiples(int32_t factor, int64_t count)
{
    int32_t *data = calloc((size_t)count + 1, sizeof *data);
    CHECK(data != NULL);
    for (int64_t i = 0; i < count; i++) {
        data[i] = factor * (int32_t)(i + 1);
    }
    return data;
}

bool are_multiples(const int32_t *data, int32_t factor, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        if (data[i] != factor * (int32_t)(i + 1)) {
            return false;
        }
    }
    return true;
}
