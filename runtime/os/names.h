/* A small set of names, such as paths, with no pointer in it. */
#ifndef RUNTIME_OS_NAMES_H
#define RUNTIME_OS_NAMES_H

#include <stdbool.h>
#include <string.h>

enum { NAME_LIST_SIZE = 2040 };

typedef struct name_list {
    size_t size;
    char data[NAME_LIST_SIZE]; /* each name ends in a NUL */
} name_list;

/* The first if `name` is NULL, and NULL after the last. The list may be from shared memory. */
static inline const char *names_next(const name_list *names, const char *name)
{
    size_t at = name ? (size_t)(name - names->data) + strlen(name) + 1 : 0;
    bool is_whole = at < names->size && names->size <= sizeof names->data &&
                    memchr(names->data + at, '\0', names->size - at);
    return is_whole ? names->data + at : NULL;
}

/* One that is there already, or does not fit, is left out. */
static inline void names_add(name_list *names, const char *added)
{
    size_t size = strlen(added) + 1;
    for (const char *name = NULL; (name = names_next(names, name));) {
        if (strcmp(name, added) == 0) {
            return;
        }
    }
    if (size < sizeof names->data && names->size <= sizeof names->data - size) {
        memcpy(names->data + names->size, added, size);
        names->size += size;
    }
}

#endif
