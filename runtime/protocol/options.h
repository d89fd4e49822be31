/* The table of options. The checks in C and in Python, the flags of `vecenv run` and of
 * vecenv-server, the messages that carry a config and the reference page all follow from it.
 *
 * It holds no defaults: those are in vecenv_default_config() and in the Python signatures, where
 * callers see them, and a test keeps the two equal. */
#ifndef RUNTIME_PROTOCOL_OPTIONS_H
#define RUNTIME_PROTOCOL_OPTIONS_H

#include <stddef.h>
#include <vecenv/vecenv.h>

/* Each kind, and the type of its field. Python's `options.Kind` has the same numbers. */
typedef enum option_kind {
    OPTION_SWITCH = 0,  /* bool */
    OPTION_COUNT = 1,   /* uint32_t, from `least` to `most` */
    OPTION_CHOICE = 2,  /* an enum, whose values index `choices` */
    OPTION_SIZE = 3,    /* uint64_t, in bytes */
    OPTION_SECONDS = 4, /* double */
    OPTION_TEXT = 5,    /* const char *, or NULL */
    OPTION_PATH = 6,    /* likewise */
    OPTION_OTHER = 7,   /* a Python object, with no field */
} option_kind;

typedef struct option_spec {
    const char *name;  /* as a Python keyword; with hyphens, as a flag */
    const char *field; /* in vecenv_config; NULL if only Python uses the option */
    size_t offset;
    option_kind kind;
    uint32_t least;
    uint32_t most;              /* 0: no limit */
    bool is_optional;           /* a number that may be left unset: None in Python, 0 in C */
    bool is_server_flag;        /* for a remote pool the server sets it; not for a choice */
    bool is_in_hello;           /* and tells its clients, as docs/reference/protocol.md says */
    const char *const *choices; /* ends with NULL */
    const char *help;
} option_spec;

/* Ends with a row that has no name. */
extern const option_spec option_table[];

#endif
