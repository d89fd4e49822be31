/* vecenv-server's command line. */
#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "net/server/server.h"

enum { LEAST_MESSAGE = 64 << 10 };

typedef enum flag_type {
    FLAG_HEADING,
    FLAG_TEXT,
    FLAG_METRICS,
    FLAG_NAMES,
    FLAG_INDICES,
    FLAG_OPTION,
    FLAG_COUNT,
    FLAG_SECONDS,
    FLAG_SIZE,
    FLAG_ON,
    FLAG_OFF,
    FLAG_KEYGEN,
    FLAG_HELP,
    FLAG_VERSION,
} flag_type;

#define AT(field) offsetof(server_options, field)

static const struct flag {
    const char *name;
    flag_type type;
    size_t offset;
    const char *value;
    const char *help;
} flags[] = {
    {"What clients may use", FLAG_HEADING, 0, NULL, NULL},
    {"env", FLAG_NAMES, AT(envs), "ENV",
     "native/CartPole-v1, a plug-in's .so, a Gymnasium id or module:factory *"},
    {"option", FLAG_OPTION, AT(env_options), "KEY=VALUE",
     "for every env: a number, true, false, none or text *"},
    {"allow-call", FLAG_NAMES, AT(permits.calls), "NAME",
     "a method to call or an attribute to read, beside render *"},
    {"allow-set", FLAG_NAMES, AT(permits.sets), "NAME",
     "an attribute to set; for both, '*' is all public ones *"},
    {"max-envs", FLAG_COUNT, AT(max_envs), "N", "for all clients together (4096)"},
    {"max-clients", FLAG_COUNT, AT(max_clients), "N", "pools at once (16)"},
    {"max-message", FLAG_SIZE, AT(max_message), "SIZE", "from a client (256MiB)"},
    {"client-timeout", FLAG_SECONDS, AT(client_timeout), "SECONDS",
     "of silence, after which a pool is closed (60)"},
    {"Who may connect", FLAG_HEADING, 0, NULL, NULL},
    {"bind", FLAG_TEXT, AT(bind), "ENDPOINT", "(" DEFAULT_BIND "); the port * is any free one"},
    {"key", FLAG_TEXT, AT(key_file), "FILE", "the server's secret key, for CURVE"},
    {"clients", FLAG_TEXT, AT(clients_file), "FILE",
     "the public keys that may connect, one a line"},
    {"insecure", FLAG_ON, AT(is_insecure), NULL, "leave loopback with no keys and no encryption"},
    {"seal", FLAG_TEXT, AT(seal_file), "FILE",
     "a secret key; servers that share it replay each other's envs"},
    {"keygen", FLAG_KEYGEN, 0, "NAME", "make NAME.key and NAME.pub, and exit"},
    {"Workers", FLAG_HEADING, 0, NULL, NULL},
    {"num-workers", FLAG_COUNT, AT(pool.num_workers), "N",
     "for a client that does not choose (one a core)"},
    {"pin-workers", FLAG_ON, AT(pool.pin_workers), NULL, "keep each on its own share of the cores"},
    {"gpus", FLAG_INDICES, AT(gpus), "I,J,...",
     "each sees one, in turn; '' hides all (Python envs)"},
    {"max-restarts", FLAG_COUNT, AT(pool.max_restarts), "N",
     "for each, in a row with no progress (5)"},
    {"restart-on", FLAG_NAMES, AT(restart_on), "TYPE",
     "an exception that is a crash: OSError, or module:Name *"},
    {"start-timeout", FLAG_SECONDS, AT(pool.start_timeout), "SECONDS",
     "for building an env (0: none)"},
    {"reset-timeout", FLAG_SECONDS, AT(pool.reset_timeout), "SECONDS", "for one env's reset (0)"},
    {"step-timeout", FLAG_SECONDS, AT(pool.step_timeout), "SECONDS", "for one env's step (0)"},
    {"idle-timeout", FLAG_SECONDS, AT(pool.idle_timeout), "SECONDS",
     "that an env with no deadline may use no CPU (600)"},
    {"heartbeat-timeout", FLAG_SECONDS, AT(pool.heartbeat_timeout), "SECONDS",
     "that a worker may be frozen (60)"},
    {"stall-warning", FLAG_SECONDS, AT(pool.stall_warning), "SECONDS",
     "before a slow operation is reported (30)"},
    {"memory-limit", FLAG_SIZE, AT(pool.memory_limit), "SIZE",
     "for a worker and its children, such as 2GiB"},
    {"no-memory-check", FLAG_OFF, AT(pool.memory_check), NULL,
     "do not watch the machine's headroom"},
    {"python", FLAG_TEXT, AT(python), "PROGRAM", "for Python envs; it must have vecenv (python3)"},
    {"no-trial", FLAG_ON, AT(skips_check), NULL, "do not build one of each env before serving"},
    {"This program", FLAG_HEADING, 0, NULL, NULL},
    {"metrics", FLAG_METRICS, AT(metrics), "[ADDRESS]",
     "serve counters to Prometheus (" DEFAULT_METRICS ")"},
    {"until-eof", FLAG_ON, AT(stops_at_eof), NULL, "also stop when standard input ends"},
    {"help", FLAG_HELP, 0, NULL, "show this"},
    {"version", FLAG_VERSION, 0, NULL, "show its release and the protocol's version"},
};
enum { FLAG_TOTAL = sizeof flags / sizeof flags[0] };

static void print_help(void)
{
    puts("Usage: vecenv-server --env ENV [FLAG...]\n\n"
         "Runs envs for vecenv.RemoteVectorEnv and libvecenv, in a pool for each client.\n"
         "Defaults are in brackets. Flags that end in * may be repeated.");
    for (const struct flag *own = flags; own < flags + FLAG_TOTAL; own++) {
        if (own->type == FLAG_HEADING) {
            printf("\n%s:\n", own->name);
        } else {
            printf("  --%s %-*s %s\n", own->name, 24 - (int)strlen(own->name),
                   own->value ? own->value : "", own->help);
        }
    }
}

__attribute__((format(printf, 1, 2))) static int misuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("vecenv-server: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\nSee vecenv-server --help.\n", stderr);
    va_end(arguments);
    return EXIT_USAGE;
}

/* Returns what follows the number, or NULL if there is none from 0 to `most`. */
static const char *read_number(const char *given, double most, double *number)
{
    char *rest;
    *number = strtod(given, &rest);
    return rest > given && *number >= 0 && *number <= most ? rest : NULL;
}

/* As in Python: in "2GiB" and "2g" a gigabyte is 2^30 bytes, and in "2 GB" it is 10^9. */
static bool read_size(const char *given, uint64_t *size)
{
    static const char prefixes[] = "kmgt";
    double number;
    const char *unit = read_number(given, 0x1p60, &number);
    if (!unit) {
        return false;
    }
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, *unit | ('a' - 'A')) : NULL;
    unit += prefix != NULL;
    bool is_decimal = strcasecmp(unit, "b") == 0;
    number *= prefix ? pow(is_decimal ? 1000 : 1024, (double)(prefix - prefixes + 1)) : 1;
    *size = number <= 0x1p60 ? (uint64_t)number : 0;
    return *size > 0 && (!*unit || is_decimal ||
                         (prefix && (!strcasecmp(unit, "i") || !strcasecmp(unit, "ib"))));
}

static void write_literal(vecenv_buffer *out, const char *given)
{
    char *after_integer;
    char *after_real;
    errno = 0;
    long long integer = strtoll(given, &after_integer, 10);
    bool is_integer = *given && !*after_integer && !errno;
    double real = strtod(given, &after_real);
    size_t size = strlen(given);
    if (is_integer) {
        write_integer(out, integer);
    } else if (*given && !*after_real) {
        vecenv_write(out, &(vecenv_value){.type = VECENV_REAL, .real = real});
    } else if (!strcasecmp(given, "true") || !strcasecmp(given, "false")) {
        write_boolean(out, !strcasecmp(given, "true"));
    } else if (!strcasecmp(given, "none")) {
        write_none(out);
    } else if (size >= 2 && *given == '"' && given[size - 1] == '"') {
        vecenv_write(out,
                     &(vecenv_value){.type = VECENV_STRING, .data = given + 1, .size = size - 2});
    } else {
        write_string(out, given);
    }
}

static bool add_option(vecenv_buffer *map, const char *given)
{
    const char *equals = strchr(given, '=');
    if (equals) {
        vecenv_value name = {
            .type = VECENV_STRING, .data = given, .size = (size_t)(equals - given)};
        vecenv_write(list_add((container){map, 0}), &name);
        write_literal(map, equals + 1);
    }
    /* Brackets are kept for lists and maps, which must not have been text before. */
    return equals > given && strspn(equals + 1, "[({") == 0;
}

static bool store(const struct flag *own, void *field, const char *given)
{
    double number = 0;
    const char *rest;
    switch (own->type) {
    case FLAG_TEXT:
        *(const char **)field = given;
        return *given;
    case FLAG_METRICS:
        *(const char **)field = given ? given : DEFAULT_METRICS;
        return true;
    case FLAG_INDICES:
        *(const char **)field = given;
        return !given[strspn(given, "0123456789,")];
    case FLAG_NAMES:
        buffer_append(field, (const void *)&given, sizeof given);
        return *given;
    case FLAG_OPTION:
        return add_option(field, given);
    case FLAG_COUNT:
        rest = read_number(given, VECENV_MAX_ENVS, &number);
        *(uint32_t *)field = rest ? (uint32_t)number : 0;
        return rest && !*rest && *(uint32_t *)field == number;
    case FLAG_SECONDS:
        rest = read_number(given, INFINITY, field);
        return rest && !*rest;
    case FLAG_SIZE:
        return read_size(given, field);
    default:
        *(bool *)field = own->type == FLAG_ON;
        return true;
    }
}

static int generate_keys(const char *name)
{
    text problem = {0};
    if (!keys_generate(name, &problem)) {
        fprintf(stderr, "vecenv-server: %s\n", problem.data);
        return EXIT_FAILURE;
    }
    printf("Wrote %s.key, which must stay secret, and %s.pub.\n", name, name);
    return EXIT_SUCCESS;
}

static int obey(server_options *self, const struct flag *own, const char *given)
{
    if (own->type == FLAG_KEYGEN) {
        return generate_keys(given);
    }
    if (own->type == FLAG_HELP) {
        print_help();
        return EXIT_SUCCESS;
    }
    if (own->type == FLAG_VERSION) {
        printf("vecenv-server %s, protocol %d\n", VECENV_VERSION, WIRE_VERSION);
        return EXIT_SUCCESS;
    }
    if (store(own, (char *)self + own->offset, given)) {
        return EXIT_GO_ON;
    }
    return misuse("--%s takes %s, which '%s' is not%s", own->name, own->value, given,
                  own->type == FLAG_OPTION ? "; text that begins with a bracket needs \"quotes\""
                                           : "");
}

static int check(const server_options *self)
{
    if (self->envs.size == 0) {
        return misuse("name an env to serve, as in --env native/CartPole-v1");
    }
    for (size_t i = 0; self->gpus && i < name_count(&self->envs); i++) {
        if (env_is_native(name_at(&self->envs, i))) {
            return misuse("--gpus is for Python envs; for native ones, set CUDA_VISIBLE_DEVICES");
        }
    }
    if (!self->key_file != !self->clients_file) {
        return misuse("--key and --clients go together");
    }
    if (self->key_file && self->is_insecure) {
        return misuse("--insecure and --key contradict each other");
    }
    if (self->max_envs == 0 || self->max_clients == 0 || self->client_timeout == 0) {
        return misuse("--max-envs, --max-clients and --client-timeout must be above 0");
    }
    if (self->max_message < LEAST_MESSAGE || self->max_message > UINT32_MAX) {
        return misuse("--max-message must be from 64KiB to under 4GiB");
    }
    if (self->pool.num_workers > VECENV_MAX_WORKERS) {
        return misuse("--num-workers can be %u at most", VECENV_MAX_WORKERS);
    }
    return EXIT_GO_ON;
}

int options_read(server_options *self, int argc, char **argv)
{
    static const char *const render = "render";
    *self = (server_options){.bind = DEFAULT_BIND,
                             .python = "python3",
                             .max_envs = 4096,
                             .max_clients = 16,
                             .max_message = 256 << 20,
                             .client_timeout = 60,
                             .pool = vecenv_default_config()};
    map_begin(&self->env_options);
    buffer_append(&self->permits.calls, (const void *)&render, sizeof(const char *));
    struct option known[FLAG_TOTAL + 1] = {0};
    for (int i = 0, count = 0; i < FLAG_TOTAL; i++) {
        if (flags[i].type != FLAG_HEADING) {
            int takes = flags[i].type == FLAG_METRICS ? optional_argument : flags[i].value != NULL;
            known[count++] = (struct option){flags[i].name, takes, NULL, 'z' + 1 + i};
        }
    }
    int outcome = EXIT_GO_ON;
    for (int found, at = optind;
         outcome == EXIT_GO_ON && (found = getopt_long(argc, argv, "+:", known, NULL)) >= 0;
         at = optind) {
        /* getopt takes any unique prefix, which a later flag could make mean something else. */
        if (found > 'z' &&
            strcspn(argv[at] + strlen("--"), "=") == strlen(flags[found - 'z' - 1].name)) {
            const struct flag *own = &flags[found - 'z' - 1];
            /* getopt takes an optional value only after an equals sign. */
            bool is_next = own->value && !optarg && optind < argc && *argv[optind] != '-';
            outcome = obey(self, own, is_next ? argv[optind++] : optarg);
        } else {
            outcome = misuse(found == ':' ? "%s needs a value" : "%s is not a flag", argv[at]);
        }
    }
    if (outcome == EXIT_GO_ON && optind < argc) {
        return misuse("%s is not a flag", argv[optind]);
    }
    return outcome == EXIT_GO_ON ? check(self) : outcome;
}
