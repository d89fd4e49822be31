#include "net/wire/libzmq.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

#define POINTER(result, name, ...) result (*name)(__VA_ARGS__);
LIBZMQ_FUNCTIONS(POINTER)
LIBSODIUM_FUNCTIONS(POINTER)

typedef struct symbol {
    const char *name;
    void *pointer;
} symbol;

#define SYMBOL(result, name, ...) {#name, (void *)&(name)},
static const symbol symbols[] = {LIBZMQ_FUNCTIONS(SYMBOL) LIBSODIUM_FUNCTIONS(SYMBOL)};

static const char advice[] = "vecenv needs libzmq 4.3 or later, built with libsodium, as in "
                             "pyzmq's wheels or Debian's libzmq5";

bool libzmq_load(const char *files, text *problem)
{
    char first[PATH_MAX];
    const char *colon = strchr(files, ':');
    const char *file = colon ? colon + 1 : files;
    snprintf(first, sizeof first, "%.*s", (int)strcspn(files, ":"), files);
    void *library = dlopen(first, RTLD_NOW) ? dlopen(file, RTLD_NOW) : NULL;
    if (!library) {
        say(problem, "cannot load libzmq: %s. %s", dlerror(), advice);
        return false;
    }
    for (size_t i = 0; i < sizeof symbols / sizeof symbols[0]; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function) {
            say(problem, "%s has no %s. %s", file, symbols[i].name, advice);
            return false;
        }
        memcpy(symbols[i].pointer, (const void *)&function, sizeof function);
    }
    int major, minor, patch;
    zmq_version(&major, &minor, &patch);
    /* An older one would not tell a wrong key from a server that is down. */
    if (major * 100 + minor < 403) {
        say(problem, "%s is of release %d.%d.%d. %s", file, major, minor, patch, advice);
        return false;
    }
    if (sodium_init() < 0) {
        say(problem, "libsodium could not start");
        return false;
    }
    return true;
}
