/* A hash table of items that are numbered in sequence. The entries live inside the items. */
#ifndef P2PD_TABLE_H
#define P2PD_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct entry {
    uint64_t number;
    struct entry *next;
};

/* Zero is an empty table. */
struct table {
    struct entry **buckets;
    size_t capacity, count;
};

/* Returns false if memory has run out. */
bool table_add(struct table *table, struct entry *entry);
struct entry *table_find(const struct table *table, uint64_t number);
void table_remove(struct table *table, struct entry *entry);

/* Empties the table, and passes each entry to `dispose`. */
void table_clear(struct table *table, void (*dispose)(struct entry *));

#endif
