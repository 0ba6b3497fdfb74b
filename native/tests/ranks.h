/* Clients, groups and operations, in the short forms that most tests need. */
#ifndef TESTS_RANKS_H
#define TESTS_RANKS_H

#include "check.h"
#include "node.h"
#include "p2pd.h"

struct op {
    p2pd_client *client;
    p2pd_op id;
};

struct rank {
    p2pd_client *client;
    p2pd_group group;
    int32_t peer;
};

/* The group "pair". Rank 0 is on the node "a", and rank 1 on "b". */
struct pair {
    struct node nodes[2];
    struct rank ranks[2];
};

/* One size for each way in which a payload reaches the daemon. The last is more than staging holds at once. */
enum { INLINE_SIZE = 1000, BOUNCED_SIZE = 300 * KIB + 4, STAGED_SIZE = 20 * MIB + 4, WRAPPED_SIZE = 50 * MIB + 4 };

/* Each waits for an operation, checks its code and then forgets it. The second checks its text too. */
#define EXPECT(op, code) expect_at(__FILE__, __LINE__, op, code, "")
#define EXPECT_TEXT(op, code, part) expect_at(__FILE__, __LINE__, op, code, part)
void expect_at(const char *file, int line, struct op op, p2pd_code code, const char *part);

/* Waits for an operation to end, forgets it, and returns its code. */
p2pd_code finish(struct op op);

struct op new_op(p2pd_client *client);
p2pd_client *connect_to(const char *socket);

/* Makes a group of two from connected clients. */
void form(struct rank ranks[2], const char *name);

/* Starts the nodes, and forms the group. `grace` may be NULL. */
struct pair open_pair(const char *grace);
void close_pair(struct pair *pair);

/* Returns once the daemon has dealt with all that the client has said so far. */
void settle(p2pd_client *client);

/* Returns a row of `*count` elements. */
p2pd_tensor bytes_at(void *data, const int64_t *count);
p2pd_tensor integers_at(int32_t *data, const int64_t *count);

/* These start an operation with the other rank of a pair. */
struct op send_tensor(const struct rank *rank, int64_t tag, p2pd_tensor tensor);
struct op receive_tensor(const struct rank *rank, int64_t tag, p2pd_tensor tensor);
struct op send_bytes(const struct rank *rank, int64_t tag, void *data, int64_t size);
struct op receive_bytes(const struct rank *rank, int64_t tag, void *data, int64_t size);
struct op receive_anything(const struct rank *rank, int64_t tag);
struct op start_call(const struct rank *rank, p2pd_call call);
struct op start_sum(const struct rank *rank, int32_t *data, int64_t count);

/* Each checks that the pair works: with a message from rank 0, and with an all-reduce. */
void check_message(const struct rank ranks[2], int64_t tag, int64_t size);
void check_sum(const struct rank ranks[2], int64_t size);

#endif
