/* Environment variables that differ between native workers. The supervisor is started with those
 * of all, worker 3's NAME as VECENV_FOR_3_NAME; python/vecenv/_common/environment.py writes them.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/native/native.h"

#define PREFIX "VECENV_FOR_"

void native_adopt_variables(uint32_t worker)
{
    char own[sizeof PREFIX + 16];
    size_t own_size = (size_t)snprintf(own, sizeof own, PREFIX "%u_", worker);
    char **kept = environ;
    for (char **entry = environ; *entry; entry++) {
        if (strncmp(*entry, own, own_size) == 0) {
            *kept++ = *entry + own_size;
        } else if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0) {
            *kept++ = *entry;
        }
    }
    *kept = NULL;
}
