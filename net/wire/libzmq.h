/* libzmq, and the libsodium that it is linked to. They are loaded at a program's start, since
 * pyzmq's wheel gives them other names in each release. */
#ifndef NET_WIRE_LIBZMQ_H
#define NET_WIRE_LIBZMQ_H

#include "net/wire/abi.h"
#include "runtime/os/text.h"

#define SYSTEM_LIBZMQ "libzmq.so.5"

/* Makes the functions of abi.h callable, or returns false after writing to `problem`. `files` is
 * "LIBZMQ" or "LIBSODIUM:LIBZMQ", since in older wheels of pyzmq the one cannot find the other. */
bool libzmq_load(const char *files, text *problem);

typedef struct zmq_msg_t {
    _Alignas(LIBZMQ_MESSAGE_ALIGNMENT) uint8_t opaque[LIBZMQ_MESSAGE_SIZE];
} zmq_msg_t;

#define CONSTANT(name, value) name = (value),
enum { LIBZMQ_CONSTANTS(CONSTANT) LIBSODIUM_CONSTANTS(CONSTANT) };
#undef CONSTANT

/* Hidden, or the libraries' own calls could be bound to these pointers. */
#define POINTER(result, name, ...)                                                                 \
    extern __attribute__((visibility("hidden"))) result (*name)(__VA_ARGS__);
LIBZMQ_FUNCTIONS(POINTER)
LIBSODIUM_FUNCTIONS(POINTER)
#undef POINTER

#endif
