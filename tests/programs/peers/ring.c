/* ring ROUNDS: each rank prints its pid, then passes messages to the next and checks its own. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MOST = 1 << 16
};

int main(int argc, char **argv)
{
    static int out[MOST], in[MOST];
    int rank, ranks, rounds = atoi(argv[1]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    printf("%d\n", getpid());
    fflush(stdout);

    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    for (int round = 0; round < rounds; round++) {
        int count = 1 << round % 17;
        for (int i = 0; i < count; i++)
            out[i] = round ^ i ^ rank;
        MPI_Sendrecv(out, count, MPI_INT, next, 0, in, count, MPI_INT, previous, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++)
            if (in[i] != (round ^ i ^ previous))
                MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Finalize();
    if (rank == 0)
        puts("right");
    return 0;
}
