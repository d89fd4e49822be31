/* Fails the n-th allocation, map or fork, or kills a worker at its n-th function call.
 *
 * The linker's --wrap and -finstrument-functions put it into the tests and into a build of
 * vecenv-worker, so the product needs no hooks. The processes share one plan through a file.
 */
#ifndef TESTS_SABOTEUR_H
#define TESTS_SABOTEUR_H

#include <stdatomic.h>
#include <stdbool.h>

#define SABOTAGE_VARIABLE "VECENV_TEST_SABOTAGE"

typedef enum sabotage_kind {
    SABOTAGE_NONE,
    SABOTAGE_LEARNER_RESOURCES,
    SABOTAGE_PROGRAM_RESOURCES, /* the supervisor's and the workers' */
    SABOTAGE_KILL_WORKER,
    SABOTAGE_NO_MEMFD,
} sabotage_kind;

typedef struct sabotage {
    _Atomic int kind;
    _Atomic int countdown; /* it strikes on reaching 0 */
    _Atomic bool denies_standbys;
    _Atomic bool has_killed_standby; /* asleep or woken */
} sabotage;

/* In the test, which becomes the learner. */
sabotage *sabotage_share(void);

/* How many of this process's allocations have not been freed. */
long sabotage_live_allocations(void);

#endif
