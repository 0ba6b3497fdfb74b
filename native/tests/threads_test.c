#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "data.h"
#include "process.h"
#include "ranks.h"

enum { THREADS = 8 };

struct worker {
    struct rank ranks[2];
    int64_t number;
};

/* Sends in the shared group, and forms one of its own for collectives, since those must come in one order. */
static void *work(void *argument)
{
    const struct worker *worker = argument;
    struct rank own[2] = {worker->ranks[0], worker->ranks[1]};
    char name[32];
    snprintf(name, sizeof name, "worker %lld", (long long)worker->number);
    form(own, name);

    uint64_t seed = (uint64_t)worker->number;
    for (int i = 0; i < 30; i++) {
        int64_t size = below(&seed, 1LL << below(&seed, 22));
        check_message(worker->ranks, worker->number, size);
        check_sum(own, size);
        p2pd_free(p2pd_alloc(KIB));
    }
    p2pd_leave(own[0].client, 0, own[0].group);
    return NULL;
}

TEST(many_threads_share_two_clients)
{
    struct pair pair = open_pair(NULL);
    struct worker workers[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){{pair.ranks[i % 2], pair.ranks[1 - (i % 2)]}, i};
        threads[i] = start_thread(work, &workers[i]);
    }
    for (int i = 0; i < THREADS; i++) {
        join_thread(threads[i]);
    }
    close_pair(&pair);
}

static void *expect_cancelled(void *argument)
{
    const struct op *op = argument;
    CHECK_EQUAL(p2pd_wait(op->client, op->id, INFINITY), P2PD_CANCELLED);
    return NULL;
}

static void *expect_no_next(void *client)
{
    CHECK_EQUAL(p2pd_next(client, INFINITY), 0);
    return NULL;
}

TEST(closing_wakes_every_thread_that_waits)
{
    struct pair pair = open_pair(NULL);
    struct op ops[2] = {receive_anything(&pair.ranks[0], 0), receive_anything(&pair.ranks[0], 1)};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        threads[i] = i < 2 ? start_thread(expect_no_next, ops[0].client) : start_thread(expect_cancelled, &ops[i % 2]);
    }
    settle(ops[0].client);
    p2pd_close(ops[0].client, 0);
    for (int i = 0; i < THREADS; i++) {
        join_thread(threads[i]);
    }
    close_pair(&pair);
}

static void *cancel(void *argument)
{
    const struct op *op = argument;
    p2pd_cancel(op->client, op->id, P2PD_CANCELLED, NULL);
    return NULL;
}

TEST(a_cancellation_cannot_lose_a_race_with_the_start)
{
    struct pair pair = open_pair(NULL);
    const struct rank *rank = &pair.ranks[0];
    int64_t size = BOUNCED_SIZE;
    p2pd_tensor tensor = bytes_at(zeros(size), &size);
    p2pd_message message = {.tensors = &tensor, .count = 1};
    for (int i = 0; i < 200; i++) {
        struct op op = new_op(rank->client);
        pthread_t waiter = start_thread(expect_cancelled, &op);
        pthread_t canceller = start_thread(cancel, &op);
        (i % 2 == 0 ? p2pd_send : p2pd_recv)(op.client, op.id, rank->group, rank->peer, 0, &message, INFINITY);
        join_thread(canceller);
        join_thread(waiter);
        EXPECT(op, P2PD_CANCELLED);
    }
    free(tensor.data);
    check_message(pair.ranks, 0, INLINE_SIZE);
    close_pair(&pair);
}

struct meddler {
    struct rank rank;
    atomic_bool stop;
};

/* Looks at whichever operations are the newest, as they start, end and are forgotten. */
static void *meddle(void *argument)
{
    struct meddler *meddler = argument;
    p2pd_client *client = meddler->rank.client;
    while (!meddler->stop) {
        p2pd_op newest = p2pd_new(client);
        for (p2pd_op op = newest - 3; op < newest; op++) {
            char text[64];
            p2pd_watch(client, op);
            p2pd_wait(client, op, 1e-3);
            p2pd_inspect(client, op, &(p2pd_info){0});
            p2pd_text(client, op, text, sizeof text);
            p2pd_incoming(client, op, NULL, 0);
        }
        p2pd_next(client, 0);
        CHECK(p2pd_inspect_group(client, meddler->rank.group, &(p2pd_group_info){0}));
        CHECK(p2pd_forget(client, newest));
    }
    return NULL;
}

TEST(a_record_may_be_forgotten_while_other_threads_wait_for_it)
{
    struct pair pair = open_pair(NULL);
    struct meddler meddlers[2] = {{.rank = pair.ranks[0]}, {.rank = pair.ranks[1]}};
    pthread_t threads[4];
    for (size_t i = 0; i < LENGTH(threads); i++) {
        threads[i] = start_thread(meddle, &meddlers[i % 2]);
    }
    for (int i = 0; i < 100; i++) {
        check_message(pair.ranks, 0, i % 4 == 0 ? BOUNCED_SIZE : INLINE_SIZE);
    }
    meddlers[0].stop = true;
    meddlers[1].stop = true;
    for (size_t i = 0; i < LENGTH(threads); i++) {
        join_thread(threads[i]);
    }
    close_pair(&pair);
}
