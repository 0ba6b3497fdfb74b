/* How a function says why it has failed. */
#ifndef P2PD_FAILURE_H
#define P2PD_FAILURE_H

#include <stdarg.h>

#include "p2pd.h"
#include "wire.h"

/* Zero is no failure. Whoever declares one frees its text, or passes it on. */
struct failure {
    p2pd_code code;
    char *text; /* NULL stands for an empty one. */
};

/* Records a failure unless there is one already. Returns false, so that a caller can return that. */
bool fail(struct failure *failure, p2pd_code code, const char *pattern, ...) __attribute__((format(printf, 3, 4)));
bool fail_for_memory(struct failure *failure);

/* These return a new string, or NULL if memory has run out. */
char *text_format(const char *pattern, ...) __attribute__((format(printf, 1, 2)));
char *text_format_list(const char *pattern, va_list arguments) __attribute__((format(printf, 1, 0)));
char *text_of(struct bytes bytes);

/* Copies text to a caller in the manner of snprintf. */
int64_t text_export(const char *text, char *buffer, size_t capacity);

static inline const char *or_empty(const char *text)
{
    return text ? text : "";
}

#endif
