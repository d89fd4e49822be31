#include "runtime/os/text.h"

#include <stdarg.h>
#include <stdio.h>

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
