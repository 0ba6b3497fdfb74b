#include "table.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 64 };

static struct entry **bucket_of(const struct table *table, uint64_t number)
{
    /* Fibonacci hashing spreads numbers that are a power of two apart. */
    const unsigned low_half = 32;
    uint64_t mixed = (number * UINT64_C(0x9e3779b97f4a7c15)) >> low_half;
    return &table->buckets[mixed & (table->capacity - 1)];
}

static void insert(struct table *table, struct entry *entry)
{
    struct entry **bucket = bucket_of(table, entry->number);
    entry->next = *bucket;
    *bucket = entry;
    table->count++;
}

static bool grow(struct table *table)
{
    struct table larger = {.capacity = table->capacity ? 2 * table->capacity : FIRST_CAPACITY};
    larger.buckets = calloc(larger.capacity, sizeof(struct entry *));
    if (!larger.buckets) {
        return false;
    }
    for (size_t i = 0; i < table->capacity; i++) {
        while (table->buckets[i]) {
            struct entry *entry = table->buckets[i];
            table->buckets[i] = entry->next;
            insert(&larger, entry);
        }
    }
    free(table->buckets);
    *table = larger;
    return true;
}

bool table_add(struct table *table, struct entry *entry)
{
    if (table->count == table->capacity && !grow(table)) {
        return false;
    }
    insert(table, entry);
    return true;
}

struct entry *table_find(const struct table *table, uint64_t number)
{
    struct entry *entry = table->count ? *bucket_of(table, number) : NULL;
    while (entry && entry->number != number) {
        entry = entry->next;
    }
    return entry;
}

void table_remove(struct table *table, struct entry *entry)
{
    struct entry **at = bucket_of(table, entry->number);
    while (*at != entry) {
        at = &(*at)->next;
    }
    *at = entry->next;
    table->count--;
}

void table_clear(struct table *table, void (*dispose)(struct entry *))
{
    for (size_t i = 0; i < table->capacity; i++) {
        while (table->buckets[i]) {
            struct entry *entry = table->buckets[i];
            table->buckets[i] = entry->next;
            dispose(entry);
        }
    }
    free(table->buckets);
    *table = (struct table){0};
}
