#include "runtime/text.h"

#include <stdarg.h>
#include <stdio.h>

enum { LONGEST_TYPE = 100, LONGEST_ERROR = 800, LONGEST_DETAIL = 240 };

void say(text *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out->data + out->size, sizeof out->data - out->size, format, arguments);
    va_end(arguments);
    out->size = strlen(out->data);
}

void say_printable(text *out, const char *words)
{
    for (const unsigned char *at = (const unsigned char *)words; *at; at++) {
        say(out, *at < ' ' || *at == 0x7f ? "\\x%02x" : "%c", *at);
    }
}

void say_bytes(text *out, double bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (bytes /= 1024; bytes >= 1024 && unit + 1 < sizeof units / sizeof units[0]; unit++) {
        bytes /= 1024;
    }
    say(out, "%.1f %s", bytes, units[unit]);
}

void say_duration(text *out, double seconds)
{
    if (seconds >= 180) {
        say(out, "%.0f min", seconds / 60);
    } else {
        say(out, seconds >= 10 ? "%.0f s" : "%.1f s", seconds);
    }
}

void say_capacity(text *out, const memory_facts *memory)
{
    say(out, memory->is_container ? "the container allows " : "the machine has ");
    say_bytes(out, (double)memory->total);
}

static int at_most(size_t size, int limit)
{
    return size < (size_t)limit ? (int)size : limit;
}

void say_error(text *out, vecenv_bytes error)
{
    vecenv_value type;
    vecenv_value message;
    if (find_typed(error, "type", VECENV_STRING, &type) &&
        find_typed(error, "message", VECENV_STRING, &message)) {
        say(out, "%.*s: %.*s", at_most(type.size, LONGEST_TYPE), (const char *)type.data,
            at_most(message.size, LONGEST_ERROR), (const char *)message.data);
    } else {
        say(out, "an error with no description");
    }
}

void say_verdict(text *out, replay_verdict verdict, const char *detail)
{
    if (verdict.loss == LOSS_UNGUARDED) {
        say(out, "could not be kept from repeating its effects (ptrace: %.*s)", LONGEST_DETAIL,
            detail);
        return;
    }
    if (verdict.loss == LOSS_RAISED) {
        say(out, "raised an error on replay (%.*s)", LONGEST_DETAIL, detail);
    } else {
        say(out, "gave %s on replay",
            verdict.loss == LOSS_OBSERVATION ? "another observation"
                                             : "another reward, flag or final observation");
    }
    say(out, ", after %llu matching step%s", (unsigned long long)verdict.steps,
        plural(verdict.steps));
}
