/* The records of operations, as callers see them: making, reading, watching and freeing them. */

#include <stdlib.h>
#include <string.h>

#include "clock.h"
#include "operation.h"

p2pd_op p2pd_new(p2pd_client *client)
{
    struct op *op = calloc(1, sizeof *op);
    if (!op) {
        return 0;
    }
    op->source = -1;
    op->error_rank = -1;
    list_init(&op->link);
    list_init(&op->ready);
    list_init(&op->event);
    list_init(&op->cuda.link);

    client_lock(client);
    p2pd_op number = ++client->last_number;
    op->entry.number = number;
    bool added = table_add(&client->operations, &op->entry);
    client_unlock(client);

    if (!added) {
        free(op);
        return 0;
    }
    return number;
}

static p2pd_code code_of(const struct op *op)
{
    if (!op) {
        return P2PD_UNKNOWN;
    }
    if (op->stage == OVER) {
        return op->failure.code;
    }
    return op->needs_memory ? P2PD_MATCHED : P2PD_PENDING;
}

p2pd_code op_code(p2pd_client *client, p2pd_op number)
{
    /* One that has not started never will, and a wait for it must not hang. */
    struct op *op = op_find(client, number);
    if (op && op->stage == NEW && client->connection.state == ENDED) {
        op_end(client, op, P2PD_NO_DAEMON, text_format("%s", connection_refusal(client)));
    }
    return code_of(op);
}

static const char *text_of_outcome(const struct op *op)
{
    return op->stage == OVER ? or_empty(op->failure.text) : "";
}

static p2pd_info info_of(const struct op *op)
{
    if (!op) {
        return (p2pd_info){.code = P2PD_UNKNOWN, .source = -1, .text_size = -1};
    }
    return (p2pd_info){
        .code = code_of(op),
        .source = op->source,
        .collective = op->collective,
        .copied = op->copied,
        .text_size = (int64_t)strlen(text_of_outcome(op)),
        .given_up = op->given_up != P2PD_OK,
    };
}

p2pd_code p2pd_inspect(p2pd_client *client, p2pd_op op, p2pd_info *info)
{
    client_lock(client);
    p2pd_info seen = info_of(op_find(client, op));
    client_unlock(client);

    if (info) {
        *info = seen;
    }
    return seen.code;
}

int64_t p2pd_text(p2pd_client *client, p2pd_op op, char *buffer, size_t capacity)
{
    client_lock(client);
    const struct op *found = op_find(client, op);
    int64_t length = text_export(found ? text_of_outcome(found) : "", buffer, capacity);
    client_unlock(client);
    return found ? length : -1;
}

int32_t p2pd_error_rank(p2pd_client *client, p2pd_op op)
{
    client_lock(client);
    const struct op *found = op_find(client, op);
    int32_t rank = found && found->stage == OVER ? found->error_rank : -1;
    client_unlock(client);
    return rank;
}

int64_t p2pd_error_node(p2pd_client *client, p2pd_op op, char *buffer, size_t capacity)
{
    client_lock(client);
    const struct op *found = op_find(client, op);
    const char *node = found && found->stage == OVER ? found->error_node : NULL;
    int64_t length = text_export(node, buffer, capacity);
    client_unlock(client);
    return node ? length : -1;
}

static void free_op(struct entry *entry)
{
    struct op *op = CONTAINER_OF(entry, struct op, entry);
    list_remove(&op->event);
    free(op->failure.text);
    free(op->error_node);
    free(op);
}

bool p2pd_forget(p2pd_client *client, p2pd_op op)
{
    client_lock(client);
    struct op *found = op_find(client, op);
    bool in_use = found && found->stage != NEW && found->stage != OVER;
    if (found && !in_use) {
        if (found->stage == NEW) {
            progress_announce(client);
        }
        table_remove(&client->operations, &found->entry);
        free_op(&found->entry);
    }
    client_unlock(client);
    return !in_use;
}

p2pd_code p2pd_take(p2pd_client *client, p2pd_op op, double timeout, p2pd_info *info)
{
    client_lock(client);
    if (timeout > 0) {
        progress_wait(client, op, clock_now() + timeout);
    }
    struct op *found = op_find(client, op);
    p2pd_info seen = info_of(found);
    if (found && info) {
        *info = seen; /* Under the lock, so that threads may share it. */
    }
    if (found && seen.code == P2PD_OK && seen.text_size == 0 && !found->watched) {
        table_remove(&client->operations, &found->entry);
        free_op(&found->entry);
    }
    client_unlock(client);
    return seen.code;
}

void op_forget_all(p2pd_client *client)
{
    table_clear(&client->operations, free_op);
}

void p2pd_watch(p2pd_client *client, p2pd_op op)
{
    client_lock(client);
    struct op *found = op_find(client, op);
    if (found && !found->watched) {
        found->watched = true;
        if (code_of(found) != P2PD_PENDING) {
            op_announce(client, found);
        }
    }
    client_unlock(client);
}

static p2pd_op take_event(p2pd_client *client)
{
    while (!list_empty(&client->events)) {
        struct op *op = CONTAINER_OF(client->events.next, struct op, event);
        list_remove(&op->event);
        if (code_of(op) != P2PD_PENDING) { /* A receive may have been given its memory meanwhile. */
            return op->entry.number;
        }
    }
    return 0;
}

p2pd_op p2pd_next(p2pd_client *client, double timeout)
{
    double until = clock_now() + timeout;
    client_lock(client);
    p2pd_op op = take_event(client);
    while (!op && !client->nudged && !connection_is_over(client) && clock_now() < until) {
        client_sleep(client, &client->event_came, until);
        op = take_event(client);
    }
    if (!op) {
        client->nudged = false;
    }
    client_unlock(client);
    return op;
}

void p2pd_nudge(p2pd_client *client)
{
    client_lock(client);
    client->nudged = true;
    pthread_cond_signal(&client->event_came);
    client_unlock(client);
}
