/* What libFuzzer calls, and what the targets share. */
#ifndef FUZZ_H
#define FUZZ_H

#include <stdlib.h>

#include "../src/wire.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void require(bool condition)
{
    if (!condition) {
        abort();
    }
}

#endif
