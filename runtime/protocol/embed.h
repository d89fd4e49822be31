/* For language bindings: what crosses between the processes. See python/bridge/embed.h. */
#ifndef RUNTIME_PROTOCOL_EMBED_H
#define RUNTIME_PROTOCOL_EMBED_H

#include <sys/types.h>
#include <vecenv/vecenv.h>

enum { VECENV_RELEASE_SIZE = 16 };

/* Writes the table of options, as a list with a map for each. */
void vecenv_describe_options(vecenv_buffer *out);

/* Sets the fields that an encoded map names. A text is a binary with its terminator, and the config
 * points into it. Returns NULL, or the name of an option whose value does not fit its field. */
const char *vecenv_config_read(vecenv_config *config, vecenv_bytes map);

/* The two descriptors that a supervisor is started with. */
typedef struct vecenv_supervisor_fds {
    int socket;
    int segment;
} vecenv_supervisor_fds;

/* Where a supervisor started by vecenv_launch_program finds them. */
#define VECENV_PROGRAM_FDS ((vecenv_supervisor_fds){.socket = 3, .segment = 4})
/* And the file of vecenv_open_reports, if there is one. */
enum { VECENV_PROGRAM_REPORTS = 5 };

/* All that a new worker needs. It holds no pointer, so it can be carried across exec. */
typedef struct vecenv_worker_spec {
    int segment;
    int stacks;
    uint32_t worker;
    uint32_t num_workers;
    uint32_t first_env;
    uint32_t env_count;
    uint32_t restarts;
    double beat_period;
    uint32_t has_standbys;
    uint32_t builds_late; /* it replaces a worker, and its replay plan says how to build the envs */
} vecenv_worker_spec;

/* The supervisor sends it before it kills a late worker, which may answer by writing its stack. */
int vecenv_stack_signal(void);

/* What a driver can say about an env. */
typedef enum vecenv_part {
    VECENV_PART_OBJECTS,
    VECENV_PART_INFO,
    VECENV_PART_FINAL_OBSERVATION,
    VECENV_PART_FINAL_INFO,
    VECENV_PART_VALUE,
    VECENV_PART_ERROR,
    VECENV_PART_COUNT,
} vecenv_part;

/* A crash record that has been read. Its pointers point into `file`. */
typedef struct vecenv_record {
    vecenv_buffer file;
    uint32_t version;    /* of its format */
    const char *env;     /* a native env's name, or "" */
    const char *message; /* the fault's */
    vecenv_bytes recipe; /* a native env's options, or the binding's recipe */
    vecenv_worker_spec spec;
    vecenv_bytes description;
    vecenv_bytes replay_log;
    char problem[512];
} vecenv_record;

/* False, with `problem` set, if the file is not a whole record. Free `file` either way. */
bool vecenv_record_open(const char *path, vecenv_record *record);

#endif
