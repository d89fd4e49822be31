/* The worker's side of a channel. worker_port.c moves its messages; worker.c acts on them. */
#ifndef RUNTIME_WORKER_H
#define RUNTIME_WORKER_H

#include "ipc/stream.h"
#include "runtime/homing.h"
#include "runtime/protocol.h"
#include "runtime/shared.h"
#include "runtime/space.h"

typedef struct worker_port {
    vecenv_seat seat;
    shared_hall *hall;
    shared_channel *channel;
    stream stream;
    spinner spinner;
    homing homing;
    uint32_t activity;
    int stack_file;
} worker_port;

/* Maps the channel and starts the heartbeat. */
bool port_attach(worker_port *port, const vecenv_seat *seat);

/* These block. They return false once the pool is closing, and exit if the rings are corrupt. */
bool port_await_admission(worker_port *port);
bool port_receive(worker_port *port);
bool port_send(worker_port *port, enum message_kind kind, vecenv_bytes body);

/* Tells the supervisor what the worker is doing, and restarts the deadline. */
void port_enter(worker_port *port, vecenv_phase phase, int32_t env);

#endif
