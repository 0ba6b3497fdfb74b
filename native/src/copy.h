/* Copies of adjacent bytes, which are most of what a client does. */
#ifndef P2PD_COPY_H
#define P2PD_COPY_H

#include <stdbool.h>
#include <stddef.h>

/* `uncached` says that the destination is part of something too large for the cache, and need not be read into it. */
void copy_bytes(char *to, const char *from, size_t length, bool uncached);

#endif
