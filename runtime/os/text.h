/* Sentences for people. What does not fit is cut off. */
#ifndef RUNTIME_OS_TEXT_H
#define RUNTIME_OS_TEXT_H

#include "runtime/os/memory.h"

enum { TEXT_SIZE = 2560 };

typedef struct text {
    char data[TEXT_SIZE];
    size_t size;
} text;

__attribute__((format(printf, 2, 3))) void say(text *out, const char *format, ...);

/* For a name or a path of the user's, which may hold what a terminal would obey. */
void say_printable(text *out, const char *words);

/* "1.9 GiB", "12 min" */
void say_bytes(text *out, double bytes);
void say_duration(text *out, double seconds);

/* "the container allows 16.0 GiB" */
void say_capacity(text *out, const memory_facts *memory);

static inline const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

#endif
