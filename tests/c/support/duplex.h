/* Two peers that load a pair of small rings, and an eventcount. No Criterion here: it cannot run
 * under ThreadSanitizer, so programs/ring_race.c runs these too. */
#ifndef TESTS_DUPLEX_H
#define TESTS_DUPLEX_H

#include "ipc/stream.h"
#include "ipc/wait.h"

enum { CAPACITY = 256, MESSAGES = 3000, LARGEST = 40 * CAPACITY };

typedef struct duplex {
    ring_shared positions[2];
    uint8_t data[2][CAPACITY];
    eventcount eventcount;
    _Atomic int asleep;
    _Atomic int turn;
} duplex;

duplex *new_duplex(void);
stream end_of(duplex *shared, int side, uint32_t generation);

/* Each pair is a peer, and the side that tells whether all went well. */
void *echo(void *shared);
bool hears_echoes(duplex *shared);

void *take_odd_turns(void *shared);
bool takes_even_turns(duplex *shared);

#endif
