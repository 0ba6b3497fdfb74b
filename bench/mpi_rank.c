/* mpi_rank send|all_reduce|reduce_scatter FIFO...: the steps of rank.py and collective_rank.py on MPI.
 * Each rank has a FIFO. For each "ROUNDS BYTES" in them, rank 0 prints the rounds' times as a line of JSON. */
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, ranks, count;
static float *tensor, *block;

enum { DECIMAL = 10, MAX_ORDER = 64 };

/* It has 20 bits, so that sums of a few are exact. */
static float whole_number(unsigned index, unsigned owner)
{
    const unsigned index_factor = 2654435761U;
    const unsigned owner_factor = 40503U;
    const unsigned dropped_bits = 12;
    return (float)((index * index_factor + owner * owner_factor) >> dropped_bits);
}

static void fill(void)
{
    for (int i = 0; i < count; i++) {
        tensor[i] = whole_number(i, rank);
    }
}

/* Aborts unless out holds, from element first on, the sum over the lowest so many ranks. */
static void check(const float *out, int first, int length, int summed)
{
    for (int i = 0; i < length; i++) {
        float sum = 0;
        for (int other = 0; other < summed; other++) {
            sum += whole_number(first + i, other);
        }
        if (out[i] != sum) {
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
}

static void pass(float *data, int length, int from)
{
    if (rank == from) {
        MPI_Send(data, length, MPI_FLOAT, 1 - rank, 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(data, length, MPI_FLOAT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static double time_send(void)
{
    float note = 0;
    if (rank == 1) {
        memset(tensor, 0, count * sizeof(float));
    }
    pass(&note, 1, 1);
    double seconds = -MPI_Wtime();
    pass(tensor, count, 0);
    pass(&note, 1, 1);
    seconds += MPI_Wtime();
    if (rank == 1) {
        check(tensor, 0, count, 1);
    }
    return seconds;
}

static double time_reduction(int scatter)
{
    const int kept = count / ranks;
    if (scatter) {
        memset(block, 0, kept * sizeof(float));
    }
    fill();
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    if (scatter) {
        MPI_Reduce_scatter_block(tensor, block, kept, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    } else {
        MPI_Allreduce(MPI_IN_PLACE, tensor, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    scatter ? check(block, rank * kept, kept, ranks) : check(tensor, 0, count, ranks);
    return seconds;
}

/* With btl_tcp_links, two ranks that dial each other at once hang. So one message opens them all from one side. */
static void open_links(void)
{
    const int length = 2 << 20;
    float *data = calloc(length, sizeof(float));
    if (rank < 2) {
        pass(data, length, 0);
    }
    free(data);
}

/* The tensors stay from one order to the next, as long as their size does. */
static void resize(long bytes)
{
    if (bytes < 0 || bytes > INT_MAX * (long)sizeof(float)) {
        abort();
    }
    count = (int)(bytes / (long)sizeof(float));
    float *new_tensor = realloc(tensor, bytes);
    float *new_block = realloc(block, bytes / ranks + 1); // NOLINT(*TaintedAlloc): it is checked above
    if (!new_tensor || !new_block) {
        abort();
    }
    tensor = new_tensor;
    block = new_block;
}

static void time_rounds(const char *operation, long rounds)
{
    const int send = strcmp(operation, "send") == 0;
    const int scatter = strcmp(operation, "reduce_scatter") == 0;
    fill();
    if (rank == 0) {
        printf("[");
    }
    for (long round = 0; round < rounds; round++) {
        const double seconds = send ? time_send() : time_reduction(scatter);
        if (rank == 0) {
            printf("%s%.9f", round ? "," : "", seconds);
        }
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        printf("]\n");
    }
    if (fflush(stdout) != 0) {
        abort();
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    open_links();
    FILE *orders = fopen(argv[2 + rank], "r");
    if (!orders) {
        abort();
    }

    /* Between turns every rank waits here and not in MPI, where it would spin. */
    char order[MAX_ORDER];
    while (fgets(order, sizeof order, orders)) {
        char *rest = NULL;
        const long rounds = strtol(order, &rest, DECIMAL);
        resize(strtol(rest, NULL, DECIMAL));
        time_rounds(argv[1], rounds);
    }
    return fclose(orders) | MPI_Finalize();
}
