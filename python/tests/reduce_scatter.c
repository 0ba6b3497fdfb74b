/* reduce_scatter FOLDER sum|prod|min|max|bxor block|counts IN_PLACE COUNT...
 * Reads each rank's int64 input from FOLDER/in.RANK, and writes its result to FOLDER/out.RANK. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *open_own(const char *folder, const char *name, int rank, const char *mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s.%d", folder, name, rank);
  return fopen(path, mode);
}

int main(int argc, char **argv) {
  int rank, total = 0, counts[64];
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int i = 5; i < argc; i++) total += counts[i - 5] = atoi(argv[i]);
  const char *names[] = {"sum", "prod", "min", "max", "bxor"};
  MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BXOR}, op = MPI_OP_NULL;
  for (int i = 0; i < 5; i++)
    if (!strcmp(argv[2], names[i])) op = ops[i];

  int64_t *in = calloc(total, sizeof *in), *out = atoi(argv[4]) ? in : calloc(total, sizeof *in);
  if (fread(in, sizeof *in, total, open_own(argv[1], "in", rank, "rb")) != (size_t)total) MPI_Abort(MPI_COMM_WORLD, 1);
  const void *source = out == in ? MPI_IN_PLACE : in;
  if (!strcmp(argv[3], "block"))
    MPI_Reduce_scatter_block(source, out, counts[0], MPI_INT64_T, op, MPI_COMM_WORLD);
  else
    MPI_Reduce_scatter(source, out, counts, MPI_INT64_T, op, MPI_COMM_WORLD);
  FILE *result = open_own(argv[1], "out", rank, "wb");
  fwrite(out, sizeof *out, counts[rank], result);
  return fclose(result) | MPI_Finalize();
}
