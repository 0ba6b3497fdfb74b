/* A doubly linked list whose links live inside their items. */
#ifndef P2PD_LIST_H
#define P2PD_LIST_H

#include <stdbool.h>
#include <stddef.h>

/* Returns the struct of which `pointer` is the given member. */
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

/* The body may remove the current link, and no other. */
#define LIST_EACH(link, head)                                                                                          \
    for (struct link * (link) = (head)->next, *following = (link)->next; (link) != (head);                             \
         (link) = following, following = (link)->next)

/* The head of a list, or an item's place in one. A link that is in no list points to itself. */
struct link {
    struct link *previous, *next;
};

static inline void list_init(struct link *link)
{
    link->previous = link;
    link->next = link;
}

static inline bool list_empty(const struct link *head)
{
    return head->next == head;
}

static inline void list_remove(struct link *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous; // NOLINT(clang-analyzer-core.NullDereference): a ring has no NULL
    list_init(link);
}

/* Does nothing if the link is in a list already. */
static inline void list_append(struct link *head, struct link *link)
{
    if (!list_empty(link)) {
        return;
    }
    link->previous = head->previous;
    link->next = head;
    head->previous->next = link;
    head->previous = link;
}

#endif
