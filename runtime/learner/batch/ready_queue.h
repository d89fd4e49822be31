/* First-ready stepping. Each link works through a queue of its own, and envs wait in one line to
 * be received, so none is passed over. */
#ifndef RUNTIME_LEARNER_BATCH_READY_QUEUE_H
#define RUNTIME_LEARNER_BATCH_READY_QUEUE_H

#include "runtime/protocol/space.h"

#define NO_ROW UINT32_MAX

struct worker_link;

typedef struct flow {
    /* An entry for each env; made at the first send */
    uint8_t *is_out;
    uint32_t *row_of; /* in the request that is being sent; otherwise NO_ROW */
    uint32_t *line;   /* a ring */
    uint32_t *batch;  /* the envs of the result */
    uint32_t *links;  /* that the request is for */
    slot rows;        /* of the result; its memory is touched only as far as it is used */
    void *row_memory;

    uint32_t line_start;
    uint32_t line_size;
    uint32_t out;
    uint32_t ready;
    uint32_t wanted;
    bool has_records;           /* some env has had one */
    struct worker_link *raiser; /* the first whose reply held an env's error */
} flow;

void flow_free(flow *self);

/* Checks the envs of a request, and then queues it. */
vecenv_status flow_send(vecenv_pool *pool, const vecenv_request *request);

/* Until `wanted` envs are ready, or none is at work. */
vecenv_status flow_wait(vecenv_pool *pool, uint32_t wanted, double timeout);

/* For dispatch.c */
void flow_take_results(vecenv_pool *pool, struct worker_link *link);
bool flow_is_satisfied(const vecenv_pool *pool);
uint32_t flow_replies_needed(const vecenv_pool *pool);

/* If an env has raised or a fault is to be raised: discards the flow, and returns the failure. */
vecenv_status flow_take_failure(vecenv_pool *pool);

/* Returns the envs of the result to the head of the line. */
void flow_put_back(vecenv_pool *pool);

/* The caller will never see the envs that are out. */
void flow_discard(vecenv_pool *pool);

#endif
