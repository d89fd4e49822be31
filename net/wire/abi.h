/* The part of libzmq 4.3's and libsodium's ABIs that is used here, so that a build needs neither's
 * headers. tests/c/net/declarations.c checks it against them. */
#ifndef NET_WIRE_ABI_H
#define NET_WIRE_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { LIBZMQ_MESSAGE_SIZE = 64, LIBZMQ_MESSAGE_ALIGNMENT = 8 };
struct zmq_msg_t;

#define LIBZMQ_CONSTANTS(X)                                                                        \
    X(ZMQ_PAIR, 0)                                                                                 \
    X(ZMQ_REP, 4)                                                                                  \
    X(ZMQ_DEALER, 5)                                                                               \
    X(ZMQ_ROUTER, 6)                                                                               \
    X(ZMQ_MAX_SOCKETS, 2)                                                                          \
    X(ZMQ_FD, 14)                                                                                  \
    X(ZMQ_EVENTS, 15)                                                                              \
    X(ZMQ_LINGER, 17)                                                                              \
    X(ZMQ_RECONNECT_IVL, 18)                                                                       \
    X(ZMQ_MAXMSGSIZE, 22)                                                                          \
    X(ZMQ_RCVHWM, 24)                                                                              \
    X(ZMQ_LAST_ENDPOINT, 32)                                                                       \
    X(ZMQ_TCP_KEEPALIVE, 34)                                                                       \
    X(ZMQ_TCP_KEEPALIVE_IDLE, 36)                                                                  \
    X(ZMQ_IMMEDIATE, 39)                                                                           \
    X(ZMQ_IPV6, 42)                                                                                \
    X(ZMQ_CURVE_SERVER, 47)                                                                        \
    X(ZMQ_CURVE_PUBLICKEY, 48)                                                                     \
    X(ZMQ_CURVE_SECRETKEY, 49)                                                                     \
    X(ZMQ_CURVE_SERVERKEY, 50)                                                                     \
    X(ZMQ_ZAP_DOMAIN, 55)                                                                          \
    X(ZMQ_CONNECT_TIMEOUT, 79)                                                                     \
    X(ZMQ_TCP_MAXRT, 80)                                                                           \
    X(ZMQ_DONTWAIT, 1)                                                                             \
    X(ZMQ_SNDMORE, 2)                                                                              \
    X(ZMQ_POLLIN, 1)                                                                               \
    X(ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL, 0x0800)                                                \
    X(ZMQ_EVENT_HANDSHAKE_SUCCEEDED, 0x1000)                                                       \
    X(ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL, 0x2000)                                                 \
    X(ZMQ_EVENT_HANDSHAKE_FAILED_AUTH, 0x4000)

#define LIBZMQ_FUNCTIONS(X)                                                                        \
    X(void, zmq_version, int *, int *, int *)                                                      \
    X(const char *, zmq_strerror, int)                                                             \
    X(void *, zmq_ctx_new, void)                                                                   \
    X(int, zmq_ctx_set, void *, int, int)                                                          \
    X(int, zmq_ctx_term, void *)                                                                   \
    X(void *, zmq_socket, void *, int)                                                             \
    X(int, zmq_close, void *)                                                                      \
    X(int, zmq_getsockopt, void *, int, void *, size_t *)                                          \
    X(int, zmq_setsockopt, void *, int, const void *, size_t)                                      \
    X(int, zmq_socket_monitor, void *, const char *, int)                                          \
    X(int, zmq_bind, void *, const char *)                                                         \
    X(int, zmq_connect, void *, const char *)                                                      \
    X(int, zmq_disconnect, void *, const char *)                                                   \
    X(int, zmq_recv, void *, void *, size_t, int)                                                  \
    X(int, zmq_send, void *, const void *, size_t, int)                                            \
    X(int, zmq_msg_init, struct zmq_msg_t *)                                                       \
    X(int, zmq_msg_init_data, struct zmq_msg_t *, void *, size_t, void (*)(void *, void *),        \
      void *)                                                                                      \
    X(int, zmq_msg_close, struct zmq_msg_t *)                                                      \
    X(int, zmq_msg_recv, struct zmq_msg_t *, void *, int)                                          \
    X(int, zmq_msg_send, struct zmq_msg_t *, void *, int)                                          \
    X(void *, zmq_msg_data, struct zmq_msg_t *)                                                    \
    X(size_t, zmq_msg_size, const struct zmq_msg_t *)                                              \
    X(int, zmq_msg_more, const struct zmq_msg_t *)                                                 \
    X(const char *, zmq_msg_gets, const struct zmq_msg_t *, const char *)                          \
    X(uint8_t *, zmq_z85_decode, uint8_t *, const char *)                                          \
    X(char *, zmq_z85_encode, char *, const uint8_t *, size_t)

#define LIBSODIUM_CONSTANTS(X)                                                                     \
    X(crypto_secretbox_NONCEBYTES, 24)                                                             \
    X(crypto_secretbox_MACBYTES, 16)

#define LIBSODIUM_FUNCTIONS(X)                                                                     \
    X(int, sodium_init, void)                                                                      \
    X(int, sodium_memcmp, const void *, const void *, size_t)                                      \
    X(void, randombytes_buf, void *, size_t)                                                       \
    X(uint32_t, randombytes_random, void)                                                          \
    X(int, crypto_scalarmult_base, uint8_t *, const uint8_t *)                                     \
    X(int, crypto_generichash, uint8_t *, size_t, const uint8_t *, unsigned long long,             \
      const uint8_t *, size_t)                                                                     \
    X(int, crypto_kdf_derive_from_key, uint8_t *, size_t, uint64_t, const char *, const uint8_t *) \
    X(int, crypto_secretbox_easy, uint8_t *, const uint8_t *, unsigned long long, const uint8_t *, \
      const uint8_t *)                                                                             \
    X(int, crypto_secretbox_open_easy, uint8_t *, const uint8_t *, unsigned long long,             \
      const uint8_t *, const uint8_t *)

#endif
