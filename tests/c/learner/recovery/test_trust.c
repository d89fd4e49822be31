/* The table that decides how much an env gives up with each death. */
#include "runtime/learner/recovery/trust.h"
#include "tests/c/support.h"

TestSuite(trust, .timeout = TIME_LIMIT);

static const trust_event own_deaths[] = {ON_INTERRUPTED, ON_FAILED, ON_STARVED, ON_BAD_RESTORE};
enum { OWN_DEATHS = sizeof own_deaths / sizeof *own_deaths };

/* Each event is its letter: bystander, interrupted, failed, starved, restore, answered, progress.
 */
static trust after(const char *events)
{
    static const char letters[EVENT_COUNT + 1] = "bifsrap";
    trust state = TRUSTED;
    for (; *events; events++) {
        state = trust_after(state, (trust_event)(strchr(letters, *events) - letters));
    }
    return state;
}

Test(trust, histories_end_where_they_should)
{
    static const struct {
        const char *events;
        trust end;
    } histories[] = {
        /* A command is tried twice, and once more if another env was to blame. */
        {"i", RETRY},
        {"ii", CUT},
        {"iai", RETRY},
        {"bb", LAST_RETRY},
        {"bba", TRUSTED},
        {"bbb", CUT},
        {"bi", CUT},
        {"f", CUT},
        /* A leak takes many commands to kill again, so an answer proves nothing. */
        {"s", STARVED},
        {"sas", CUT},
        {"saps", STARVED},
        {"si", RETRY},
        /* A fresh episode that dies as well points at the state that it kept. */
        {"fa", SUSPECT},
        {"fai", SUSPECT_RETRY},
        {"faia", SUSPECT},
        {"faii", WRAPPERS_ONLY},
        {"faf", WRAPPERS_ONLY},
        {"fapf", CUT},
        {"ff", WRAPPERS_ONLY},
        {"r", WRAPPERS_ONLY},
        {"ra", STRIPPED},
        {"rai", BLANK},
        {"rr", BLANK},
        {"rra", STRIPPED},
    };
    for (size_t i = 0; i < sizeof histories / sizeof *histories; i++) {
        cr_expect_eq(after(histories[i].events), histories[i].end, "%s", histories[i].events);
    }
}

Test(trust, progress_forgives_everything_and_no_death_does)
{
    for (trust state = TRUSTED; state < TRUST_COUNT; state++) {
        cr_expect_eq(trust_after(state, ON_PROGRESS), TRUSTED);
        cr_expect_neq(trust_after(state, ON_BYSTANDER), TRUSTED);
        for (size_t i = 0; i < OWN_DEATHS; i++) {
            trust next = trust_after(state, own_deaths[i]);
            cr_expect(next < TRUST_COUNT && (next > state || next == BLANK), "%d, %zu", state, i);
        }
    }
}

Test(trust, a_bystander_is_never_built_again)
{
    for (trust state = TRUSTED; state < TRUST_COUNT; state++) {
        trust next = trust_after(state, ON_BYSTANDER);
        cr_expect(next == state || next <= CUT, "%d", state);
    }
}

Test(trust, any_run_of_deaths_reaches_a_blank_env_within_the_default_restart_budget)
{
    unsigned states = 1U << TRUSTED;
    for (uint32_t death = 0; death < vecenv_default_config().max_restarts; death++) {
        unsigned next = 0;
        for (trust state = TRUSTED; state < TRUST_COUNT; state++) {
            for (size_t i = 0; i < OWN_DEATHS && (states >> state & 1); i++) {
                next |= 1U << trust_after(state, own_deaths[i]);
            }
        }
        states = next;
    }
    cr_assert_eq(states, 1U << BLANK);
}
