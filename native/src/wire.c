#include "wire.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fields are copied as they lie in memory");

enum { FIRST_CAPACITY = 256 };

struct bytes bytes_of(const char *text)
{
    return (struct bytes){text, text ? strlen(text) : 0};
}

bool bytes_equal(struct bytes a, struct bytes b)
{
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

int64_t sizes_at(struct sizes sizes, size_t index)
{
    int64_t value = 0;
    memcpy(&value, (const char *)sizes.data + index * sizeof value, sizeof value);
    return value;
}

bool writer_reserve(struct writer *writer, size_t more)
{
    if (writer->failed || more <= writer->capacity - writer->size) {
        return !writer->failed;
    }
    size_t capacity = writer->capacity ? 2 * writer->capacity : FIRST_CAPACITY;
    if (capacity - writer->size < more) {
        capacity = writer->size + more;
    }
    char *data = realloc(writer->data, capacity);
    if (!data) {
        writer->failed = true;
        return false;
    }
    writer->data = data;
    writer->capacity = capacity;
    return true;
}

struct bytes writer_bytes(const struct writer *writer)
{
    return (struct bytes){writer->data, writer->size};
}

void writer_free(struct writer *writer)
{
    free(writer->data);
    *writer = (struct writer){0};
}

void put_raw(struct writer *writer, const void *data, size_t size)
{
    if (size > 0 && writer_reserve(writer, size)) {
        memcpy(writer->data + writer->size, data, size);
        writer->size += size;
    }
}

void put_u8(struct writer *writer, uint8_t value)
{
    put_raw(writer, &value, sizeof value);
}

void put_int(struct writer *writer, int32_t value)
{
    put_raw(writer, &value, sizeof value);
}

void put_u64(struct writer *writer, uint64_t value)
{
    put_raw(writer, &value, sizeof value);
}

void put_i64(struct writer *writer, int64_t value)
{
    put_raw(writer, &value, sizeof value);
}

void put_bytes(struct writer *writer, struct bytes value)
{
    put_int(writer, (int32_t)value.size);
    put_raw(writer, value.data, value.size);
}

void put_sizes(struct writer *writer, struct sizes value)
{
    put_int(writer, (int32_t)value.count);
    put_raw(writer, value.data, value.count * sizeof(int64_t));
}

struct bytes get_raw(struct reader *reader, size_t size)
{
    if (size > reader->rest.size) {
        reader->failed = true;
    }
    if (reader->failed || size == 0) {
        return (struct bytes){"", 0};
    }
    struct bytes taken = {reader->rest.data, size};
    reader->rest.data += size;
    reader->rest.size -= size;
    return taken;
}

static uint64_t get_fixed(struct reader *reader, size_t size)
{
    uint64_t value = 0;
    struct bytes taken = get_raw(reader, size);
    memcpy(&value, taken.data, taken.size);
    return value;
}

uint8_t get_u8(struct reader *reader)
{
    return (uint8_t)get_fixed(reader, sizeof(uint8_t));
}

int32_t get_int(struct reader *reader)
{
    return (int32_t)get_fixed(reader, sizeof(int32_t));
}

uint64_t get_u64(struct reader *reader)
{
    return get_fixed(reader, sizeof(uint64_t));
}

int64_t get_i64(struct reader *reader)
{
    return (int64_t)get_fixed(reader, sizeof(int64_t));
}

size_t get_count(struct reader *reader, size_t item_size)
{
    size_t count = get_fixed(reader, sizeof(uint32_t));
    if (count > reader->rest.size / item_size) {
        reader->failed = true;
    }
    return reader->failed ? 0 : count;
}

struct bytes get_bytes(struct reader *reader)
{
    return get_raw(reader, get_count(reader, 1));
}

struct sizes get_sizes(struct reader *reader)
{
    size_t count = get_count(reader, sizeof(int64_t));
    return (struct sizes){get_raw(reader, count * sizeof(int64_t)).data, count};
}

bool reader_finished(const struct reader *reader)
{
    return !reader->failed && reader->rest.size == 0;
}
