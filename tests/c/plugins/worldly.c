/* The synthetic env with no save or restore, and with steps that touch the world. More options:
 *
 *   log=PATH log_mode=w|a flush=0|1   each step writes its number there, with stdio
 *   peer=PATH allow=0|1               each step sends its number to that socket
 *   input=PATH                        each step reads that file
 */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

/* The worker has one by that name. */
#define synthetic_plugin inner_plugin
#include "envs/synthetic.c" /* NOLINT(bugprone-suspicious-include) */

enum { PATH_SIZE = sizeof((struct sockaddr_un *)0)->sun_path };

/* Outside the block, where only a fork or a repeat of every step finds it. */
static long steps_taken;
static FILE *log_file;
static int64_t flushes;
static int peer = -1;
static char input[PATH_SIZE];

static bool option_text(vecenv_host *host, const char *name, char out[PATH_SIZE])
{
    vecenv_value value;
    return host->option(host, name, &value) &&
           snprintf(out, PATH_SIZE, "%.*s", (int)value.size, (const char *)value.data) > 0;
}

static void *create_worldly(vecenv_host *host)
{
    char path[PATH_SIZE];
    char mode[PATH_SIZE] = "w";
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int64_t allows = 0;
    option_integer(host, "flush", 0, 1, &flushes);
    option_integer(host, "allow", 0, 1, &allows);
    option_text(host, "log_mode", mode);
    option_text(host, "input", input);
    if (option_text(host, "log", path)) {
        log_file = fopen(path, mode);
        if (!log_file) {
            abort();
        }
    }
    if (option_text(host, "peer", address.sun_path)) {
        peer = socket(AF_UNIX, SOCK_DGRAM, 0);
        if (connect(peer, (struct sockaddr *)&address, sizeof address) != 0) {
            abort();
        }
    }
    if (allows) {
        host->allow_replay(host);
    }
    return create(host);
}

static void step_worldly(void *self, const vecenv_io *io)
{
    step(self, io);
    steps_taken++;
    if (log_file) {
        /* Wide, so that a few steps fill the buffer, which then ends within a row. */
        fprintf(log_file, "%300ld\n", steps_taken);
    }
    if (log_file && flushes) {
        fflush(log_file);
    }
    if (peer >= 0) {
        (void)send(peer, &steps_taken, sizeof steps_taken, MSG_DONTWAIT);
    }
    FILE *file = *input ? fopen(input, "r") : NULL;
    if (file) {
        (void)fgetc(file);
        fclose(file);
    }
}

static void destroy_worldly(void *self)
{
    destroy(self);
    if (log_file) {
        fclose(log_file);
    }
}

const vecenv_plugin *vecenv_plugin_entry(void)
{
    static vecenv_plugin plugin;
    plugin = inner_plugin;
    plugin.create = create_worldly;
    plugin.step = step_worldly;
    plugin.destroy = destroy_worldly;
    plugin.save = NULL;
    plugin.restore = NULL;
    return &plugin;
}
