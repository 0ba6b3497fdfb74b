/* Payloads and seeded chance. The caller frees what these return. */
#ifndef TESTS_DATA_H
#define TESTS_DATA_H

#include <stdbool.h>
#include <stdint.h>

/* Advances a seed, and returns a number from 0 to `bound` - 1. */
int64_t below(uint64_t *seed, int64_t bound);

void *zeros(int64_t size);
void *random_bytes(uint64_t seed, int64_t size);
bool same(const void *a, const void *b, int64_t size);
bool are_zeros(const void *data, int64_t size);

/* Element i is `factor` times i + 1. */
int32_t *multiples(int32_t factor, int64_t count);
bool are_multiples(const int32_t *data, int32_t factor, int64_t count);

#endif
