#include "node.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "process.h"

enum { MAX_FLAG = 48, MAX_FLAGS = 12 };

static pid_t spawn(char flags[][MAX_FLAG], const char *log_path)
{
    char *arguments[MAX_FLAGS + 2] = {getenv("P2PD_BINARY")};
    CHECK(arguments[0] != NULL);
    for (size_t i = 0; flags[i][0] != '\0'; i++) {
        arguments[i + 1] = flags[i];
    }

    int log = open(log_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    CHECK(log >= 0);
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(log, STDOUT_FILENO);
        dup2(log, STDERR_FILENO);
        execv(arguments[0], arguments);
        FAIL("cannot run %s", arguments[0]);
    }
    close(log);
    return pid;
}

static long number_after(const char *text, const char *label)
{
    const char *found = strstr(text, label);
    CHECK(found != NULL);
    return strtol(found + strlen(label), NULL, 10);
}

static void await_ports(struct node *node, const char *log_path)
{
    char log[16 * KIB] = "";
    while (strstr(log, "http_port=") == NULL) {
        pause_briefly();
        bool ended = waitpid(node->pid, NULL, WNOHANG) != 0;
        read_file(log_path, log, sizeof log);
        if (ended) {
            FAIL("the daemon ended: %s", log);
        }
    }
    node->link_port = number_after(log, "link_port=");
    node->gossip_port = number_after(log, "gossip_port=");
}

void start_node(struct node *node)
{
    if (access("key", F_OK) != 0) {
        char keygen[MAX_FLAGS][MAX_FLAG] = {"keygen", "key"};
        await_success(spawn(keygen, "keygen.log"));
    }

    snprintf(node->socket, sizeof node->socket, "%s.sock", node->name);
    char flags[MAX_FLAGS][MAX_FLAG] = {"serve", "--key-file=key", "--bind=127.0.0.1", "--http-port=0"};
    size_t count = 4;
    snprintf(flags[count++], MAX_FLAG, "--name=%s", node->name);
    snprintf(flags[count++], MAX_FLAG, "--socket=%s", node->socket);
    snprintf(flags[count++], MAX_FLAG, "--link-port=%ld", node->link_port);
    snprintf(flags[count++], MAX_FLAG, "--gossip-port=%ld", node->gossip_port);
    if (node->grace != NULL) {
        snprintf(flags[count++], MAX_FLAG, "--grace=%s", node->grace);
    }
    if (node->seed != 0) {
        snprintf(flags[count], MAX_FLAG, "--join=127.0.0.1:%ld", node->seed);
    }

    char log_path[16];
    snprintf(log_path, sizeof log_path, "%s.log", node->name);
    node->pid = spawn(flags, log_path);
    await_ports(node, log_path);
}

void stop_node(struct node *node, int signal)
{
    if (node->pid == 0) {
        return;
    }
    CHECK(kill(node->pid, signal) == 0);
    CHECK_EQUAL(waitpid(node->pid, NULL, 0), node->pid);
    node->pid = 0;
}

void freeze_node(const struct node *node)
{
    CHECK(kill(node->pid, SIGSTOP) == 0);
    /* Its threads run on for a moment after the signal is sent. */
    CHECK_EQUAL(waitpid(node->pid, NULL, WUNTRACED), node->pid);
}

void thaw_node(const struct node *node)
{
    CHECK(kill(node->pid, SIGCONT) == 0);
}
