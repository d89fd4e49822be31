/* Names and sentences for what the processes tell each other. */
#ifndef RUNTIME_PROTOCOL_DESCRIBE_H
#define RUNTIME_PROTOCOL_DESCRIBE_H

#include "runtime/os/text.h"
#include "runtime/protocol/messages.h"

typedef struct signal_facts {
    const char *name;
    int number;
    bool is_own; /* a process brings it on itself */
} signal_facts;

signal_facts facts_of_signal(int number);

/* The kind of fault that a death is. */
vecenv_status fault_status_of(const notice *death);
bool is_death_from_outside(const notice *death);

/* An env's encoded error, as its type and message. */
void say_error(text *out, vecenv_bytes error);

/* What a replay found, as a predicate: "gave another observation on replay, after 3 steps". */
void say_verdict(text *out, replay_verdict verdict, const char *detail);

#endif
