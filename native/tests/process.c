#include "process.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { MAX_ENTRIES = 1024 };

static long own_threads[MAX_ENTRIES];
static size_t own_thread_count;

/* Lists a folder of /proc whose entries are numbers, and returns how many there are. */
static size_t list_numbers(const char *path, long numbers[MAX_ENTRIES])
{
    DIR *folder = opendir(path);
    CHECK(folder != NULL);
    size_t count = 0;
    for (const struct dirent *entry = readdir(folder); entry != NULL; entry = readdir(folder)) {
        if (entry->d_name[0] != '.') {
            CHECK(count < MAX_ENTRIES);
            numbers[count++] = strtol(entry->d_name, NULL, 10);
        }
    }
    closedir(folder);
    return count;
}

static void *do_nothing(void *argument)
{
    return argument;
}

void note_own_threads(void)
{
    /* The thread sanitizer starts a thread of its own along with the program's first. */
    join_thread(start_thread(do_nothing, NULL));
    own_thread_count = list_numbers("/proc/self/task", own_threads);
}

static bool is_own(long thread)
{
    for (size_t i = 0; i < own_thread_count; i++) {
        if (own_threads[i] == thread) {
            return true;
        }
    }
    return false;
}

/* Returns the number behind a label in one of a thread's files, or 0 if the thread has just ended. */
static long long thread_figure(long thread, const char *file, const char *label)
{
    char path[64];
    char text[4 * KIB];
    snprintf(path, sizeof path, "/proc/self/task/%ld/%s", thread, file);
    read_file(path, text, sizeof text);
    const char *found = strstr(text, label);
    return found == NULL ? 0 : strtoll(found + strlen(label), NULL, 10);
}

struct threads observe_other_threads(void)
{
    long threads[MAX_ENTRIES];
    size_t count = list_numbers("/proc/self/task", threads);
    struct threads sum = {0};
    for (size_t i = 0; i < count; i++) {
        if (!is_own(threads[i])) {
            sum.count++;
            sum.switches += thread_figure(threads[i], "status", "\nvoluntary_ctxt_switches:");
            sum.switches += thread_figure(threads[i], "status", "\nnonvoluntary_ctxt_switches:");
            sum.nanoseconds += thread_figure(threads[i], "schedstat", "");
        }
    }
    return sum;
}

size_t count_descriptors(void)
{
    long descriptors[MAX_ENTRIES];
    return list_numbers("/proc/self/fd", descriptors);
}

size_t count_shared_mappings(void)
{
    static char maps[MIB];
    read_file("/proc/self/maps", maps, sizeof maps);
    size_t count = 0;
    for (const char *found = strstr(maps, "/memfd:"); found != NULL; found = strstr(found + 1, "/memfd:")) {
        count++;
    }
    return count;
}

void read_file(const char *path, char *text, size_t capacity)
{
    size_t size = 0;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    while (file >= 0) {
        ssize_t got = read(file, text + size, capacity - 1 - size);
        if (got <= 0) {
            close(file);
            break;
        }
        size += (size_t)got;
    }
    text[size] = '\0';
}

void pause_briefly(void)
{
    usleep(2000);
}

pthread_t start_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, run, argument), 0);
    return thread;
}

void join_thread(pthread_t thread)
{
    CHECK_EQUAL(pthread_join(thread, NULL), 0);
}

void await_success(pid_t child)
{
    int status = 0;
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK_EQUAL(status, 0);
}
