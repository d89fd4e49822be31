#include "runtime/learner/recovery/trust.h"

/* clang-format off */
static const uint8_t transitions[TRUST_COUNT][EVENT_COUNT] = {
/*                  bystander      interrupted    failed         starved        bad restore    answered  progress */
[TRUSTED]       = {RETRY,         RETRY,         CUT,           STARVED,       WRAPPERS_ONLY, TRUSTED,  TRUSTED},
[STARVED]       = {RETRY,         RETRY,         CUT,           CUT,           WRAPPERS_ONLY, STARVED,  TRUSTED},
[RETRY]         = {LAST_RETRY,    CUT,           CUT,           CUT,           WRAPPERS_ONLY, TRUSTED,  TRUSTED},
[LAST_RETRY]    = {CUT,           CUT,           CUT,           CUT,           WRAPPERS_ONLY, TRUSTED,  TRUSTED},
[CUT]           = {CUT,           WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, SUSPECT,  TRUSTED},
[SUSPECT]       = {RETRY,         SUSPECT_RETRY, WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, SUSPECT,  TRUSTED},
[SUSPECT_RETRY] = {LAST_RETRY,    WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, WRAPPERS_ONLY, SUSPECT,  TRUSTED},
[WRAPPERS_ONLY] = {WRAPPERS_ONLY, BLANK,         BLANK,         BLANK,         BLANK,         STRIPPED, TRUSTED},
[STRIPPED]      = {RETRY,         BLANK,         BLANK,         BLANK,         BLANK,         STRIPPED, TRUSTED},
[BLANK]         = {BLANK,         BLANK,         BLANK,         BLANK,         BLANK,         STRIPPED, TRUSTED},
};
/* clang-format on */

trust trust_after(trust before, trust_event event)
{
    return (trust)transitions[before][event];
}
