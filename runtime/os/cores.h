/* The cores that a pool may use: by the affinity that it inherits, by its CPU quota, and by the
 * other ranks of a distributed job. */
#ifndef RUNTIME_OS_CORES_H
#define RUNTIME_OS_CORES_H

#include "ipc/wait.h"

typedef struct cores {
    uint32_t allowed;
    double quota; /* in cores, the tightest of those that apply; 0: none */
} cores;

/* `root` is as in cgroup.h. */
cores cores_find(const char *root);

/* How many workers can run at once. */
uint32_t cores_usable(cores self);
spin_style cores_spin_style(cores self, uint32_t processes);

/* Confines the caller to its share of the allowed cores. With more workers than those, each gets
 * one core, in turn. */
void cores_pin(uint32_t worker, uint32_t num_workers);

#endif
