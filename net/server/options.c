/* vecenv-server's command line: its own flags, and those that the table of options marks. */
#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "net/server/server.h"
#include "net/wire/libzmq.h"
#include "runtime/protocol/options.h"

enum { MIN_MESSAGE = 64 << 10, MAX_FLAGS = 128, HELP_INDENT = 30, HELP_WIDTH = 100 };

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
    FLAG_HELP,
    FLAG_VERSION,
} flag_type;

#define AT(field) offsetof(server_options, field)

typedef struct flag {
    char name[32];
    flag_type type;
    size_t offset;
    const char *value;
    const char *help;
} flag;

static const flag own_flags[] = {
    {"", FLAG_HEADING, 0, NULL, "What clients may use"},
    {"env", FLAG_NAMES, AT(envs), "ENV",
     "native/CartPole-v1, a plug-in's .so, a Gymnasium id, module:factory *"},
    {"option", FLAG_OPTION, AT(env_options), "KEY=VALUE",
     "for every env: a number, true, false, none or text *"},
    {"allow-call", FLAG_NAMES, AT(allow_list.calls), "NAME",
     "a method to call or an attribute to read, beside render *"},
    {"allow-set", FLAG_NAMES, AT(allow_list.sets), "NAME",
     "an attribute to set; for both, '*' is all public ones *"},
    {"max-envs", FLAG_COUNT, AT(max_envs), "N", "for all clients together"},
    {"max-clients", FLAG_COUNT, AT(max_clients), "N", "pools at once"},
    {"max-message", FLAG_SIZE, AT(max_message), "SIZE", "from a client (256MiB)"},
    {"client-timeout", FLAG_SECONDS, AT(client_timeout), "SECONDS",
     "of silence, after which a pool is closed"},
    {"", FLAG_HEADING, 0, NULL, "Who may connect"},
    {"bind", FLAG_TEXT, AT(bind), "ENDPOINT", "(" DEFAULT_BIND "); the port * is any free one"},
    {"key", FLAG_TEXT, AT(key_file), "FILE", "the server's secret key, for CURVE"},
    {"clients", FLAG_TEXT, AT(clients_file), "FILE",
     "the public keys that may connect, one a line"},
    {"insecure", FLAG_ON, AT(is_insecure), NULL, "leave loopback with no keys and no encryption"},
    {"seal", FLAG_TEXT, AT(seal_file), "FILE",
     "a secret key; servers that share it replay each other's envs"},
    {"keygen", FLAG_TEXT, AT(new_keys), "NAME", "make NAME.key and NAME.pub, and exit"},
    {"", FLAG_HEADING, 0, NULL, "Workers"},
    {"num-workers", FLAG_COUNT, AT(pool.num_workers), "N",
     "for a client that does not choose (one a core)"},
    {"gpus", FLAG_INDICES, AT(gpus), "I,J,...",
     "each sees one, in turn; '' hides all (Python envs)"},
    {"restart-on", FLAG_NAMES, AT(restart_on), "TYPE",
     "an exception that is a crash: OSError, or module:Name *"},
    {"python", FLAG_TEXT, AT(python), "PROGRAM", "for Python envs; it must have vecenv (python3)"},
    {"no-trial", FLAG_ON, AT(skips_check), NULL, "do not build one of each env before serving"},
    {"", FLAG_HEADING, 0, NULL, "This program"},
    {"metrics", FLAG_METRICS, AT(metrics), "[ADDRESS]",
     "serve counters to Prometheus (" DEFAULT_METRICS ")"},
    {"until-eof", FLAG_ON, AT(stops_at_eof), NULL, "also stop when standard input ends"},
    {"libzmq", FLAG_TEXT, AT(libzmq), "[SODIUM:]FILE",
     "the library to load (" SYSTEM_LIBZMQ "; after pip, pyzmq's)"},
    {"help", FLAG_HELP, 0, NULL, "show this"},
    {"version", FLAG_VERSION, 0, NULL, "show its release and the protocol's version"},
    {"", FLAG_HEADING, 0, NULL, "Each client's pool (a timeout of 0 is none)"},
};

/* The kinds of option that can be flags. */
static const flag flag_of_kind[] = {
    [OPTION_SWITCH] = {.type = FLAG_ON},
    [OPTION_COUNT] = {.type = FLAG_COUNT, .value = "N"},
    [OPTION_SIZE] = {.type = FLAG_SIZE, .value = "SIZE"},
    [OPTION_SECONDS] = {.type = FLAG_SECONDS, .value = "SECONDS"},
    [OPTION_TEXT] = {.type = FLAG_TEXT, .value = "TEXT"},
    [OPTION_PATH] = {.type = FLAG_TEXT, .value = "PATH"},
};

static server_options default_options(void)
{
    return (server_options){.bind = DEFAULT_BIND,
                            .python = "python3",
                            .libzmq = SYSTEM_LIBZMQ,
                            .max_envs = 4096,
                            .max_clients = 16,
                            .max_message = 256 << 20,
                            .client_timeout = 60,
                            .pool = vecenv_default_config()};
}

static flag flag_for(const option_spec *option, const vecenv_config *defaults)
{
    flag made = flag_of_kind[option->kind];
    made.offset = AT(pool) + option->offset;
    made.help = option->help;
    if (option->kind == OPTION_SWITCH && *(const bool *)((const char *)defaults + option->offset)) {
        made.type = FLAG_OFF;
    }
    snprintf(made.name, sizeof made.name, "%s%s", made.type == FLAG_OFF ? "no-" : "", option->name);
    for (char *gap = made.name; (gap = strchr(gap, '_'));) {
        *gap = '-';
    }
    return made;
}

/* Leaves a row with no help at the end. */
static void list_flags(flag flags[MAX_FLAGS], const vecenv_config *defaults)
{
    memcpy(flags, own_flags, sizeof own_flags);
    size_t count = sizeof own_flags / sizeof own_flags[0];
    for (const option_spec *option = option_table; option->name; option++) {
        if (option->is_server_flag && option->field) {
            flags[count++] = flag_for(option, defaults);
        }
    }
    flags[count] = (flag){0};
}

static void print_flag(const flag *own, const server_options *defaults)
{
    const void *field = (const char *)defaults + own->offset;
    text help = {0};
    say(&help, "%s%s", own->type == FLAG_OFF ? "Turns this off: " : "", own->help);
    if (own->type == FLAG_COUNT && *(const uint32_t *)field) {
        say(&help, " (%u)", *(const uint32_t *)field);
    } else if (own->type == FLAG_SECONDS) {
        say(&help, " (%g)", *(const double *)field);
    }
    int column = printf("  --%s %-*s", own->name, HELP_INDENT - 6 - (int)strlen(own->name),
                        own->value ? own->value : "");
    for (const char *word = help.data; *word; word += strspn(word, " ")) {
        int size = (int)strcspn(word, " ");
        if (column + 1 + size > HELP_WIDTH) {
            column = printf("\n%*s", HELP_INDENT - 1, "") - 1;
        }
        column += printf(" %.*s", size, word);
        word += size;
    }
    putchar('\n');
}

static void print_help(const flag *flags)
{
    puts("Usage: vecenv-server --env ENV [FLAG...]\n\n"
         "Runs envs for vecenv.RemoteVectorEnv and libvecenv, in a pool for each client.\n"
         "Defaults are in brackets. Flags that end in * may be repeated.");
    const server_options defaults = default_options();
    for (const flag *own = flags; own->help; own++) {
        if (own->type == FLAG_HEADING) {
            printf("\n%s:\n", own->help);
        } else {
            print_flag(own, &defaults);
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
    /* A leading bracket is reserved, so that lists and maps can be added without a change of
     * meaning. */
    return equals > given && strspn(equals + 1, "[({") == 0;
}

static bool store(const flag *own, void *field, const char *given)
{
    double number = 0;
    const char *rest;
    switch (own->type) {
    case FLAG_TEXT:
        *(const char **)field = given;
        return *given;
    case FLAG_METRICS:
        *(const char **)field = *given ? given : DEFAULT_METRICS;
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
        rest = read_number(given, INT32_MAX, &number);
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

static int apply(server_options *self, const flag *flags, const flag *own, const char *given)
{
    if (own->type == FLAG_HELP) {
        print_help(flags);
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
    if (self->max_envs > VECENV_MAX_ENVS || self->max_clients > VECENV_MAX_ENVS) {
        return misuse("--max-envs and --max-clients can be %u at most", VECENV_MAX_ENVS);
    }
    if (self->max_message < MIN_MESSAGE || self->max_message > UINT32_MAX) {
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
    *self = default_options();
    map_begin(&self->env_options);
    buffer_append(&self->allow_list.calls, (const void *)&render, sizeof(const char *));
    flag flags[MAX_FLAGS];
    list_flags(flags, &self->pool);
    struct option known[MAX_FLAGS] = {0};
    for (int i = 0, count = 0; flags[i].help; i++) {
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
            const flag *own = &flags[found - 'z' - 1];
            /* getopt takes an optional value only after an equals sign. */
            bool is_next = own->value && !optarg && optind < argc && *argv[optind] != '-';
            const char *given = is_next ? argv[optind++] : optarg;
            outcome = apply(self, flags, own, given ? given : "");
        } else {
            outcome = misuse(found == ':' ? "%s needs a value" : "%s is not a flag", argv[at]);
        }
    }
    if (outcome == EXIT_GO_ON && optind < argc) {
        return misuse("%s is not a flag", argv[optind]);
    }
    return outcome == EXIT_GO_ON && !self->new_keys ? check(self) : outcome;
}
