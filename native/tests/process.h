/* What the kernel says about the test's own process, and a few helpers for threads and files. */
#ifndef TESTS_PROCESS_H
#define TESTS_PROCESS_H

#include <pthread.h>
#include <stddef.h>
#include <sys/types.h>

struct threads {
    size_t count;
    long long switches;    /* How often they have left a processor. */
    long long nanoseconds; /* How long they have run. */
};

/* Notes the threads that exist so far, the sanitizer's included. */
void note_own_threads(void);

/* Sums over the threads that have started since note_own_threads. */
struct threads observe_other_threads(void);

size_t count_descriptors(void);
size_t count_shared_mappings(void);

/* Reads as much of a file as fits, as a string, which is empty if there is no such file. */
void read_file(const char *path, char *text, size_t capacity);

/* Sleeps between two looks at a condition. */
void pause_briefly(void);

pthread_t start_thread(void *(*run)(void *), void *argument);
void join_thread(pthread_t thread);

/* Waits for a child, which must exit with 0. */
void await_success(pid_t child);

#endif
