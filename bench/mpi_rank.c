/* mpi_rank all_reduce|reduce_scatter BYTES ROUNDS: the steps of collective_rank.py on MPI, after one round to warm up.
 * Rank 0 prints the slowest rank's seconds for each round, one a line. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static float whole_number(int index, int rank) { return (float)((index * 2654435761u + rank * 40503u) >> 12); }

int main(int argc, char **argv) {
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int scatter = !strcmp(argv[1], "reduce_scatter"), count = atol(argv[2]) / sizeof(float), rounds = atoi(argv[3]);
  const int kept = scatter ? count / ranks : count, first = scatter ? rank * kept : 0;
  float *tensor = malloc(count * sizeof(float)), *out = scatter ? malloc(kept * sizeof(float)) : tensor;

  for (int round = 0; round <= rounds; round++) {
    memset(out, 0, kept * sizeof(float));
    for (int i = 0; i < count; i++) tensor[i] = whole_number(i, rank);
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    if (scatter)
      MPI_Reduce_scatter_block(tensor, out, kept, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else
      MPI_Allreduce(MPI_IN_PLACE, tensor, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);

    for (int i = 0; i < kept; i++) {
      float sum = 0;
      for (int other = 0; other < ranks; other++) sum += whole_number(first + i, other);
      if (out[i] != sum) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (rank == 0 && round > 0) printf("%.9f\n", seconds);
  }
  return MPI_Finalize();
}
