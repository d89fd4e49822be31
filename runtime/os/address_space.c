#include "runtime/os/address_space.h"

#include <stdio.h>
#include <sys/resource.h>

#include "runtime/os/embed.h"
#include "runtime/os/proc.h"

typedef struct cap {
    int resource;
    const char *flag;
    const char *field; /* of /proc/self/status */
    uint64_t limit;
    uint64_t left;
} cap;

static cap tighter_cap(void)
{
    cap caps[] = {{.resource = RLIMIT_AS, .flag = "-v", .field = "VmSize:"},
                  {.resource = RLIMIT_DATA, .flag = "-d", .field = "VmData:"}};
    for (cap *own = caps; own < caps + 2; own++) {
        struct rlimit limit;
        own->left = UINT64_MAX;
        if (getrlimit(own->resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
            char status[4096] = "";
            read_text(status, sizeof status, "/proc/self/status");
            uint64_t used = number_in(status, own->field) << 10;
            own->limit = limit.rlim_cur;
            own->left = own->limit > used ? own->limit - used : 0;
        }
    }
    return caps[caps[1].left < caps[0].left];
}

uint64_t address_space_left(void)
{
    return tighter_cap().left;
}

void say_address_space_cap(text *out)
{
    cap own = tighter_cap();
    if (own.left != UINT64_MAX) {
        say(out, " `ulimit %s` lets each process map ", own.flag);
        say_bytes(out, (double)own.limit);
        say(out, ", and the learner has ");
        say_bytes(out, (double)own.left);
        say(out, " of that left.");
    }
}

void vecenv_describe_address_space(char *out, size_t size)
{
    text sentence = {0};
    say_address_space_cap(&sentence);
    snprintf(out, size, "%s", sentence.data);
}
