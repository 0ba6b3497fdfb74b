/* The encoding of fields, as docs/wire-protocol.md gives it. internal/wire is its twin in Go. */
#ifndef P2PD_WIRE_H
#define P2PD_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Bytes that belong to something else. */
struct bytes {
    const char *data;
    size_t size;
};

/* A list of 64-bit integers, which need not be aligned. */
struct sizes {
    const void *data;
    size_t count;
};

struct bytes bytes_of(const char *text);
bool bytes_equal(struct bytes a, struct bytes b);
int64_t sizes_at(struct sizes sizes, size_t index);

/* A buffer that grows. Zero is an empty one. If memory runs out it is marked, and takes nothing more. */
struct writer {
    char *data;
    size_t size, capacity;
    bool failed;
};

/* Makes room for so many more bytes, and reports whether there is. */
bool writer_reserve(struct writer *writer, size_t more);
struct bytes writer_bytes(const struct writer *writer);
void writer_free(struct writer *writer);

void put_raw(struct writer *writer, const void *data, size_t size);
void put_u8(struct writer *writer, uint8_t value);
void put_int(struct writer *writer, int32_t value);
void put_u64(struct writer *writer, uint64_t value);
void put_i64(struct writer *writer, int64_t value);
void put_bytes(struct writer *writer, struct bytes value);
void put_sizes(struct writer *writer, struct sizes value);

/* Reads fields from the front of some bytes. Past their end it is marked, and gives zeros. */
struct reader {
    struct bytes rest;
    bool failed;
};

struct bytes get_raw(struct reader *reader, size_t size);
uint8_t get_u8(struct reader *reader);
int32_t get_int(struct reader *reader);
uint64_t get_u64(struct reader *reader);
int64_t get_i64(struct reader *reader);
struct bytes get_bytes(struct reader *reader);
struct sizes get_sizes(struct reader *reader);

/* Reads the length of a list whose items take at least so many bytes each, and fails if they cannot all follow. */
size_t get_count(struct reader *reader, size_t item_size);

/* Reports whether every field was there, and nothing more. */
bool reader_finished(const struct reader *reader);

static inline int64_t min64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

#endif
