/* A worker's connection to its pool: its rings, its heartbeat, and the status that the supervisor
 * watches. */
#ifndef RUNTIME_WORKER_PORT_H
#define RUNTIME_WORKER_PORT_H

#include "runtime/protocol/segment_layout.h"
#include "runtime/worker/affinity.h"
#include "runtime/worker/embed.h"

typedef struct worker_port {
    vecenv_worker_spec spec;
    segment_header *header;
    shared_channel *channel;
    mapping slots;
    stream stream;
    spinner spinner;
    affinity affinity;
    uint32_t activity;
    int stack_file;
    bool is_in_learner;
    vecenv_reporter reporter;
    uint32_t settings_version;
} worker_port;

/* Maps the channel and starts the heartbeat. */
bool port_attach(worker_port *port, const vecenv_worker_spec *spec);

/* Only maps the channel, which the learner has made ready. Then port_send never blocks. */
bool port_attach_in_learner(worker_port *port, const vecenv_worker_spec *spec);
void port_detach(worker_port *port);

/* Sends more of the last reply, or receives more of a command. True once a whole command is in. */
bool port_poll(worker_port *port);

/* In a standby that has become the worker. */
bool port_resume(worker_port *port, uint32_t restarts);

/* Whether a forked child is to have the worker's part of the segment. */
void port_share_with_forks(const worker_port *port, bool shares);

/* These block. They return false once the pool is closing, and exit if the rings are corrupt. */
bool port_await_admission(worker_port *port);
bool port_receive(worker_port *port);
bool port_send(worker_port *port, enum message_kind kind, vecenv_bytes body);

bool port_is_closing(const worker_port *port);

/* Tells the supervisor what the worker is doing, and restarts the deadline. */
void port_enter(worker_port *port, vecenv_phase phase, int32_t env);

#endif
