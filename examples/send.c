/* Rank 0 sends a tensor to rank 1, and then the two add theirs up. With a daemon running:
 *
 *     cc send.c $(pkg-config --cflags --libs p2pd) -o send
 *     ./send 0 & ./send 1
 */
#include <math.h>
#include <p2pd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS = 2, TAG = 0, TIMEOUT = 60, MAX_CAUSE = 1024 };

/* Waits for an operation and frees its record. If it has failed, this prints why and exits. */
static void finish(p2pd_client *client, p2pd_op op)
{
    p2pd_code code = p2pd_wait(client, op, INFINITY);
    if (code != P2PD_OK) {
        char cause[MAX_CAUSE] = "";
        p2pd_text(client, op, cause, sizeof cause);
        fprintf(stderr, "%s: %s\n", p2pd_code_name(code), cause);
        p2pd_destroy(client);
        exit(EXIT_FAILURE);
    }
    p2pd_forget(client, op);
}

int main(int argc, char **argv)
{
    if (argc != 2 || (strcmp(argv[1], "0") != 0 && strcmp(argv[1], "1") != 0)) {
        fputs("usage: send 0|1\n", stderr);
        return EXIT_FAILURE;
    }
    int32_t rank = argv[1][0] - '0';

    p2pd_client *client = p2pd_create();
    if (!client) {
        perror("p2pd_create");
        return EXIT_FAILURE;
    }
    p2pd_op op = p2pd_new(client);
    p2pd_connect(client, op, NULL, TIMEOUT);
    finish(client, op);

    p2pd_group group = p2pd_new(client);
    p2pd_join(client, group, "example", rank, RANKS, NULL, TIMEOUT);
    finish(client, group);

    float data[3] = {0};
    const int64_t shape[] = {3};
    p2pd_tensor tensor = {.data = data, .dtype = "float32", .element_size = sizeof(float), .rank = 1, .shape = shape};
    p2pd_message message = {.tensors = &tensor, .count = 1};
    op = p2pd_new(client);
    if (rank == 0) {
        data[0] = 1;
        data[1] = 2;
        data[2] = 3;
        p2pd_send(client, op, group, 1, TAG, &message, TIMEOUT);
    } else {
        p2pd_recv(client, op, group, 0, TAG, &message, TIMEOUT);
    }
    finish(client, op);

    p2pd_call sum = {
        .kind = P2PD_ALL_REDUCE, .reduction = P2PD_SUM, .input = &tensor, .inputs = 1, .output = &tensor, .outputs = 1};
    op = p2pd_new(client);
    p2pd_collective(client, op, group, &sum, TIMEOUT);
    finish(client, op);

    printf("rank %d has %g %g %g\n", rank, data[0], data[1], data[2]);
    p2pd_destroy(client);
    return EXIT_SUCCESS;
}
