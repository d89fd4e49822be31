#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "net/server/server.h"

enum { MAX_A_SECOND = 20, ESCAPE_SIZE = 4, STAMP_SIZE = 32 };

void log_line(const char *format, ...)
{
    char said[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(said, sizeof said, format, arguments);
    va_end(arguments);

    char line[STAMP_SIZE + ESCAPE_SIZE * sizeof said];
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    char *end = line + strftime(line, STAMP_SIZE, "%FT%TZ ", &now);
    for (const uint8_t *byte = (const uint8_t *)said; *byte; byte++) {
        bool is_plain = *byte >= ' ' && *byte <= '~' && *byte != '\\';
        end += snprintf(end, ESCAPE_SIZE + 1, is_plain ? "%c" : "\\x%02x", *byte);
    }
    *end++ = '\n';
    (void)!write(STDERR_FILENO, line, (size_t)(end - line));
}

bool log_has_room(void)
{
    static double began;
    static unsigned count;
    if (clock_now() - began >= 1) {
        began = clock_now();
        count = 0;
    }
    if (++count == MAX_A_SECOND + 1) {
        log_line("refusals are many, so the rest of this second's are not logged");
    }
    return count <= MAX_A_SECOND;
}
