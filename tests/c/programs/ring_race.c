/* The rings between two threads, since ThreadSanitizer sees only within one process. */
#include <pthread.h>
#include <stdio.h>

#include "tests/c/support/duplex.h"

static bool across_threads(void *(*peer)(void *), bool (*goes_well)(duplex *))
{
    duplex *shared = new_duplex();
    pthread_t thread;
    return pthread_create(&thread, NULL, peer, shared) == 0 && goes_well(shared) &&
           pthread_join(thread, NULL) == 0;
}

int main(void)
{
    int passed = across_threads(echo, hears_echoes);
    passed += across_threads(take_odd_turns, takes_even_turns);
    printf("rings: %d passed, %d failed\n", passed, 2 - passed);
    return passed != 2;
}
