#include "failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *text_format_list(const char *pattern, va_list arguments)
{
    char *text = NULL;
    return vasprintf(&text, pattern, arguments) < 0 ? NULL : text;
}

bool fail(struct failure *failure, p2pd_code code, const char *pattern, ...)
{
    if (failure->code == P2PD_OK) {
        va_list arguments;
        va_start(arguments, pattern);
        *failure = (struct failure){code, text_format_list(pattern, arguments)};
        va_end(arguments);
    }
    return false;
}

bool fail_for_memory(struct failure *failure)
{
    return fail(failure, P2PD_LIMIT, "this process is out of memory");
}

char *text_format(const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    char *text = text_format_list(pattern, arguments);
    va_end(arguments);
    return text;
}

char *text_of(struct bytes bytes)
{
    return strndup(bytes.size ? bytes.data : "", bytes.size);
}

int64_t text_export(const char *text, char *buffer, size_t capacity)
{
    return snprintf(buffer, capacity, "%s", or_empty(text));
}

const char *p2pd_code_name(p2pd_code code)
{
    static const char *const names[] = {"unknown", "matched",  "pending",   "ok",       "cancelled",
                                        "timeout", "mismatch", "peer_lost", "aborted",  "refused",
                                        "limit",   "invalid",  "failed",    "no_daemon"};
    bool known = code >= P2PD_UNKNOWN && code <= P2PD_NO_DAEMON;
    return names[known ? code - P2PD_UNKNOWN : 0];
}
