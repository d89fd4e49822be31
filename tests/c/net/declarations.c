/* Compiles only if our declarations agree with the real headers. */
#include <sodium.h>
#include <zmq.h>

#include "net/wire/abi.h"

#define SAME_VALUE(theirs, ours) _Static_assert((theirs) == (ours), #theirs " is not " #ours);
LIBZMQ_CONSTANTS(SAME_VALUE)
LIBSODIUM_CONSTANTS(SAME_VALUE)
SAME_VALUE(sizeof(zmq_msg_t), LIBZMQ_MESSAGE_SIZE)
SAME_VALUE(_Alignof(zmq_msg_t), LIBZMQ_MESSAGE_ALIGNMENT)

#define SAME_FUNCTION(result, name, ...)                                                           \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name);
LIBZMQ_FUNCTIONS(SAME_FUNCTION)
LIBSODIUM_FUNCTIONS(SAME_FUNCTION)
