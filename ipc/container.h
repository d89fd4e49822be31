#ifndef IPC_CONTAINER_H
#define IPC_CONTAINER_H

#include "ipc/buffer.h"

/* A map or a list whose count is kept up to date as it grows. */
typedef struct container {
    vecenv_buffer *out;
    size_t mark;
} container;

container map_begin(vecenv_buffer *out);
container list_begin(vecenv_buffer *out);

/* Both return the buffer, to which the caller writes one value. */
vecenv_buffer *list_add(container list);
vecenv_buffer *map_add(container map, const char *key);

void map_integer(container map, const char *key, int64_t integer);
void map_flag(container map, const char *key, bool truth);
void map_real(container map, const char *key, double real);
void map_string(container map, const char *key, const char *string);
void map_span(container map, const char *key, vecenv_type type, vecenv_bytes bytes);

#endif
