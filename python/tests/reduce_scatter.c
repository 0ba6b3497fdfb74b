/* reduce_scatter FOLDER sum|prod|min|max|bxor block|counts IN_PLACE COUNT...
 * Reads each rank's int64 input from FOLDER/in.RANK, and writes its result to FOLDER/out.RANK. */
#include <limits.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum argument { FOLDER = 1, REDUCTION, FORM, IN_PLACE, FIRST_COUNT };
enum { MAX_RANKS = 64, DECIMAL = 10 };

static FILE *open_own(const char *folder, const char *name, int rank, const char *mode)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s.%d", folder, name, rank);
    FILE *file = fopen(path, mode);
    if (!file) {
        abort();
    }
    return file;
}

static MPI_Op reduction_named(const char *name)
{
    const char *names[] = {"sum", "prod", "min", "max", "bxor"};
    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BXOR};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if (strcmp(name, names[i]) == 0) {
            return ops[i];
        }
    }
    return MPI_OP_NULL;
}

int main(int argc, char **argv)
{
    int rank = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    size_t total = 0;
    int counts[MAX_RANKS] = {0};
    for (int i = 0; i < argc - FIRST_COUNT; i++) {
        counts[i] = (int)strtol(argv[FIRST_COUNT + i], NULL, DECIMAL);
        total += counts[i];
    }

    int64_t *in = calloc(2 * total + 1, sizeof *in);
    FILE *input = open_own(argv[FOLDER], "in", rank, "rb");
    if (!in || fread(in, sizeof *in, total, input) != total || fclose(input) != 0) {
        abort();
    }

    const int in_place = strcmp(argv[IN_PLACE], "0") != 0;
    const void *source = in_place ? MPI_IN_PLACE : in;
    int64_t *out = in_place ? in : in + total;
    MPI_Op op = reduction_named(argv[REDUCTION]);
    if (strcmp(argv[FORM], "block") == 0) {
        MPI_Reduce_scatter_block(source, out, counts[0], MPI_INT64_T, op, MPI_COMM_WORLD);
    } else {
        MPI_Reduce_scatter(source, out, counts, MPI_INT64_T, op, MPI_COMM_WORLD);
    }

    FILE *result = open_own(argv[FOLDER], "out", rank, "wb");
    if (fwrite(out, sizeof *out, counts[rank], result) != (size_t)counts[rank]) {
        abort();
    }
    free(in);
    return fclose(result) | MPI_Finalize();
}
