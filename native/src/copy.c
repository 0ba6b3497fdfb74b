#include "copy.h"

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>

enum {
    CACHE_LINE = 64,
    PAGE = 4 << 10,
    /* How far ahead a streaming copy asks for its source. */
    PREFETCH_DISTANCE = 8 * CACHE_LINE,
};

/* On AMD's processors, the instruction that memcpy uses is five times slower if the destination lies just past the
 * source within a page. That is where a large array from malloc lies beside a slot. */
static bool defeats_memcpy(const char *to, const char *from)
{
    uintptr_t lead = ((uintptr_t)to - (uintptr_t)from) % PAGE;
    return lead > 0 && lead < CACHE_LINE;
}

/* The destination is aligned, and the length is of whole lines. */
__attribute__((always_inline)) static inline void copy_lines(char *to, const char *from, size_t length, bool uncached)
{
    for (size_t line = 0; line < length; line += CACHE_LINE) {
        if (line + PREFETCH_DISTANCE < length) {
            __builtin_prefetch(from + line + PREFETCH_DISTANCE);
        }
#pragma GCC unroll 4
        for (size_t at = line; at < line + CACHE_LINE; at += sizeof(__m128i)) {
            __m128i value = _mm_loadu_si128((const void *)(from + at));
            if (uncached) {
                _mm_stream_si128((void *)(to + at), value);
            } else {
                _mm_store_si128((void *)(to + at), value);
            }
        }
    }
}

void copy_bytes(char *to, const char *from, size_t length, bool uncached)
{
    if (length < PAGE || !(uncached || defeats_memcpy(to, from))) {
        memcpy(to, from, length);
        return;
    }
    size_t head = -(uintptr_t)to % CACHE_LINE;
    size_t body = (length - head) / CACHE_LINE * CACHE_LINE;
    memcpy(to, from, head);
    if (uncached) {
        copy_lines(to + head, from + head, body, true);
        _mm_sfence(); /* No lock orders streaming stores. */
    } else {
        copy_lines(to + head, from + head, body, false);
    }
    memcpy(to + head + body, from + head + body, length - head - body);
}

#else

void copy_bytes(char *to, const char *from, size_t length, bool uncached)
{
    (void)uncached;
    memcpy(to, from, length);
}

#endif
