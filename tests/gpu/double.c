#include "tests/gpu/double.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GPUS = 4, INVALID_VALUE = 1, INVALID_DEVICE = 101, BAD_HANDLE = 400, UNWRITTEN = 0xcd };
typedef enum kind { GONE, ON_DEVICE, PINNED, REGISTERED, STREAM, EVENT } kind;

/* A copy; or else a wait, until another stream has done `size` pieces of work. */
typedef struct work {
    uint8_t *to;
    const uint8_t *from;
    size_t size;
    uint8_t *as_queued; /* what a host source held */
    struct object *awaited;
    struct work *next;
} work;

/* Never freed, so that a stale handle is recognized. */
typedef struct object {
    kind kind;
    int gpu;
    uint8_t *base;
    size_t size;
    work *first, *last;
    size_t queued, done;   /* of a stream; an event's `queued` is its stream's when recorded */
    struct object *stream; /* of an event */
    struct object *next;
} object;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static object *objects;
static object *legacy_streams[GPUS];
static pid_t starter;
static _Thread_local int current = -1;
static _Thread_local cuda_error last_error;
static char context_handles[GPUS];
static struct {
    unsigned contexts;
    int driver, runtime, device_waits, countdown;
    size_t memory;
    cuda_error error, sticky;
    char function[64], violation[256];
} state = {.driver = 13000, .runtime = 12000, .memory = 1 << 30};

static cuda_error violate(const char *function, const char *what, cuda_error error)
{
    if (!*state.violation) {
        snprintf(state.violation, sizeof state.violation, "%s: %s", function, what);
    }
    return error;
}

static object *add(kind what, void *base, size_t size)
{
    object *self = calloc(1, sizeof *self);
    *self = (object){.kind = what, .gpu = current, .base = base, .size = size, .next = objects};
    return objects = self;
}

static object *holding(const void *address, size_t size)
{
    for (object *own = objects; own; own = own->next) {
        size_t offset = (uintptr_t)address - (uintptr_t)own->base;
        if (own->kind != GONE && own->base && offset < own->size && size <= own->size - offset) {
            return own;
        }
    }
    return NULL;
}

static size_t bytes_of(kind what)
{
    size_t sum = 0;
    for (object *own = objects; own; own = own->next) {
        sum += own->kind == what && (what != ON_DEVICE || own->gpu == current) ? own->size : 0;
    }
    return sum;
}

static void run(object *stream, size_t until)
{
    for (; stream && stream->first && stream->done < until; stream->done++) {
        work *next = stream->first;
        stream->first = next->next;
        if (next->as_queued && memcmp(next->as_queued, next->from, next->size) != 0) {
            violate("cudaMemcpyAsync", "its source changed before it had ended", 0);
        }
        if (next->awaited) {
            run(next->awaited, next->size);
        } else {
            memcpy(next->to, next->from, next->size);
        }
        free(next->as_queued);
        free(next);
    }
}

static void queue(object *stream, work next)
{
    work *own = malloc(sizeof *own);
    *own = next;
    *(stream->first ? &stream->last->next : &stream->first) = own;
    stream->last = own;
    stream->queued++;
}

/* The copies that have yet to touch this memory, or with NULL, any. */
static int copies_for(const object *memory)
{
    int count = 0;
    for (object *own = objects; own; own = own->next) {
        for (work *next = own->first; next; next = next->next) {
            count += !next->awaited && (!memory || holding(next->to, 1) == memory ||
                                        holding(next->from, 1) == memory);
        }
    }
    return count;
}

static object *stream_of(cuda_stream handle)
{
    if ((uintptr_t)handle > CUDA_LEGACY_STREAM) {
        return (object *)handle;
    }
    if (!legacy_streams[current]) {
        legacy_streams[current] = add(STREAM, NULL, 1);
    }
    return legacy_streams[current];
}

static bool is_due(const char *function)
{
    bool releases = strstr(function, "Free") || strstr(function, "Destroy") ||
                    strstr(function, "Unregister") || strstr(function, "Synchronize") ||
                    strstr(function, "Set");
    bool counts = *state.function ? strcmp(function, state.function) == 0 : !releases;
    if (!counts || state.countdown <= 0) {
        return false;
    }
    return --state.countdown == 0;
}

static cuda_error begin(const char *function, bool needs_context)
{
    pthread_mutex_lock(&lock);
    if (starter && starter != getpid()) {
        return violate(function, "called in a forked child", CUDA_NOT_INITIALIZED);
    }
    if (state.driver / 1000 < state.runtime / 1000) {
        return CUDA_DRIVER_TOO_OLD;
    }
    starter = getpid();
    if (is_due(function)) {
        return state.error;
    }
    if (needs_context) {
        current = current < 0 ? 0 : current;
        state.contexts |= 1U << current;
    }
    return needs_context ? state.sticky : 0;
}

static cuda_error end(cuda_error error)
{
    pthread_mutex_unlock(&lock);
    last_error = error ? error : last_error;
    return error;
}

/* The body of a function, whose `outcome` is evaluated only if nothing else has failed it. */
#define CALL(needs_context, outcome)                                                               \
    cuda_error error = begin(__func__, needs_context);                                             \
    return end(error ? error : (cuda_error)(outcome))

static cuda_error allocate(kind what, void **out, size_t size)
{
    if (what == ON_DEVICE && size > state.memory - bytes_of(what)) {
        return CUDA_OUT_OF_MEMORY;
    }
    *out = memset(aligned_alloc(256, (size + 255) / 256 * 256), UNWRITTEN, size);
    add(what, *out, size);
    return 0;
}

static cuda_error give_up(const char *function, kind what, void *base)
{
    object *own = holding(base, 1);
    if (!own || own->kind != what || own->base != base) {
        return violate(function, "not a pointer that it can release", INVALID_VALUE);
    }
    if (copies_for(own) > 0) {
        return violate(function, "a copy has yet to touch this memory", INVALID_VALUE);
    }
    own->kind = GONE;
    free(what == REGISTERED ? NULL : base);
    return 0;
}

static cuda_error check(const char *function, const void *handle, kind what)
{
    const object *own = handle;
    return own && own->kind == what && own->gpu == current
               ? 0
               : violate(function, "a handle is stale, or of another GPU", BAD_HANDLE);
}

static cuda_error destroy(const char *function, void *handle, kind what)
{
    cuda_error error = check(function, handle, what);
    if (!error) {
        ((object *)handle)->kind = GONE;
    }
    return error;
}

static bool is_on_this_gpu(const void *address, size_t size)
{
    const object *own = holding(address, size);
    return own && own->kind == ON_DEVICE && own->gpu == current;
}

static cuda_error copy(void *to, const void *from, size_t size, unsigned way, object *stream,
                       bool waits)
{
    if ((way != CUDA_TO_HOST && !is_on_this_gpu(to, size)) ||
        (way != CUDA_TO_DEVICE && !is_on_this_gpu(from, size))) {
        return violate("a copy", "it is not within one allocation of this GPU", INVALID_VALUE);
    }
    if (way == CUDA_TO_DEVICE && !waits && !holding(from, size)) {
        violate("cudaMemcpyAsync", "its source is not pinned", 0);
    }
    cuda_error error = check("a copy", stream, STREAM);
    if (!error) {
        uint8_t *as_queued = way == CUDA_TO_DEVICE ? memcpy(malloc(size), from, size) : NULL;
        queue(stream, (work){.to = to, .from = from, .size = size, .as_queued = as_queued});
        run(stream, waits ? stream->queued : 0);
    }
    return error;
}

static cuda_error join(const char *function, object *event, object *stream, bool records)
{
    if (check(function, event, EVENT) || check(function, stream, STREAM)) {
        return BAD_HANDLE;
    }
    if (records) {
        event->stream = stream;
        event->queued = stream->queued;
    } else if (event->stream) {
        queue(stream, (work){.awaited = event->stream, .size = event->queued});
    }
    return 0;
}

static cuda_error await(const char *function, object *own, kind what)
{
    cuda_error error = check(function, own, what);
    if (!error) {
        run(what == EVENT ? own->stream : own, own->queued);
    }
    return error;
}

static cuda_error await_device(void)
{
    state.device_waits++;
    for (object *own = objects; own; own = own->next) {
        run(own, own->first && own->gpu == current ? own->queued : 0);
    }
    return 0;
}

/* As from CUDA 12, this makes a context. */
static cuda_error choose(int gpu)
{
    if (gpu < 0 || gpu >= GPUS) {
        return INVALID_DEVICE;
    }
    current = gpu;
    state.contexts |= 1U << gpu;
    return 0;
}

/* clang-format off */
cuda_error cudaGetDeviceCount(int *count) { CALL(false, (*count = GPUS, 0)); }
cuda_error cudaGetDevice(int *gpu) { CALL(false, (*gpu = current < 0 ? 0 : current, 0)); }
cuda_error cudaSetDevice(int gpu) { CALL(false, choose(gpu)); }
cuda_error cudaDeviceSynchronize(void) { CALL(true, await_device()); }
cuda_error cudaMemGetInfo(size_t *left, size_t *total)
    { CALL(true, (*total = state.memory, *left = *total - bytes_of(ON_DEVICE), 0)); }
cuda_error cudaMalloc(void **out, size_t size) { CALL(true, allocate(ON_DEVICE, out, size)); }
cuda_error cudaFree(void *base) { CALL(true, base ? give_up(__func__, ON_DEVICE, base) : 0); }
cuda_error cudaHostAlloc(void **out, size_t size, unsigned flags)
    { CALL(true, flags ? INVALID_VALUE : allocate(PINNED, out, size)); }
cuda_error cudaFreeHost(void *base) { CALL(true, give_up(__func__, PINNED, base)); }
cuda_error cudaHostRegister(void *base, size_t size, unsigned flags)
    { CALL(true, flags || holding(base, 1) || !add(REGISTERED, base, size)); }
cuda_error cudaHostUnregister(void *base) { CALL(true, give_up(__func__, REGISTERED, base)); }
cuda_error cudaMemcpy(void *to, const void *from, size_t size, unsigned way)
    { CALL(true, copy(to, from, size, way, stream_of(NULL), true)); }
cuda_error cudaMemcpyAsync(void *to, const void *from, size_t size, unsigned way, cuda_stream on)
    { CALL(true, copy(to, from, size, way, stream_of(on), false)); }
cuda_error cudaStreamCreateWithFlags(cuda_stream *out, unsigned flags)
    { CALL(true, flags != CUDA_STREAM_NON_BLOCKING || !(*out = (void *)add(STREAM, NULL, 0))); }
cuda_error cudaStreamDestroy(cuda_stream stream) { CALL(true, destroy(__func__, stream, STREAM)); }
cuda_error cudaStreamSynchronize(cuda_stream stream)
    { CALL(true, await(__func__, stream_of(stream), STREAM)); }
cuda_error cudaStreamWaitEvent(cuda_stream stream, cuda_event event, unsigned flags)
    { CALL(true, flags ? INVALID_VALUE : join(__func__, (void *)event, stream_of(stream), false)); }
cuda_error cudaEventCreateWithFlags(cuda_event *out, unsigned flags)
    { CALL(true, flags != CUDA_EVENT_UNTIMED || !(*out = (void *)add(EVENT, NULL, 0))); }
cuda_error cudaEventDestroy(cuda_event event) { CALL(true, destroy(__func__, event, EVENT)); }
cuda_error cudaEventRecord(cuda_event event, cuda_stream stream)
    { CALL(true, join(__func__, (void *)event, stream_of(stream), true)); }
cuda_error cudaEventSynchronize(cuda_event event)
    { CALL(true, await(__func__, (void *)event, EVENT)); }
cuda_error cuCtxSetCurrent(cuda_context context)
    { CALL(false, (current = context ? (int)((char *)context - context_handles) : -1, 0)); }
cuda_error cuInit(unsigned flags)
    { CALL(false, flags ? INVALID_VALUE : double_masked_gpu() < 0 ? CUDA_NO_DEVICE : 0); }
cuda_error cuDeviceGet(int *device, int index) { CALL(false, (*device = index, 0)); }

int double_failure_is_due(void) { return state.countdown > 0; }
void double_stick(cuda_error error) { state.sticky = error; }
const char *double_violation(void) { return state.violation; }
unsigned double_contexts(void) { return starter == getpid() ? state.contexts : 0; }
int double_queued_copies(void) { return copies_for(NULL); }
int double_device_waits(void) { return state.device_waits; }
size_t double_pinned_bytes(void) { return bytes_of(PINNED); }
void double_set_memory(size_t bytes) { state.memory = bytes; }
/* clang-format on */

cuda_error cudaDriverGetVersion(int *version)
{
    *version = state.driver;
    return 0;
}

cuda_error cudaGetLastError(void)
{
    cuda_error error = last_error;
    last_error = 0;
    return error;
}

const char *cudaGetErrorString(cuda_error error)
{
    return error == CUDA_OUT_OF_MEMORY ? "out of memory" : "as the test asked";
}

cuda_error cuCtxGetCurrent(cuda_context *context)
{
    *context = current < 0 ? NULL : (cuda_context)&context_handles[current];
    return starter == getpid() ? 0 : CUDA_NOT_INITIALIZED;
}

void double_forget(void)
{
    memset(&state, 0, sizeof state);
    double_set_driver(13000, 12000);
    double_set_memory(1 << 30);
    current = -1;
    last_error = 0;
}

void double_set_driver(int version, int runtime_version)
{
    state.driver = version;
    state.runtime = runtime_version;
}

void double_fail(const char *function, int n, cuda_error error)
{
    snprintf(state.function, sizeof state.function, "%s", function ? function : "");
    state.countdown = n;
    state.error = error;
}

int double_live_objects(void)
{
    int count = 0;
    for (object *own = objects; own; own = own->next) {
        /* A legacy stream, which nobody made, has a size. */
        count += own->kind != GONE && !(own->kind == STREAM && own->size);
    }
    return count;
}

/* GPU 2's UUID is GPU-2. */
int double_masked_gpu(void)
{
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    mask = !mask ? "0" : strncmp(mask, "GPU-", 4) == 0 ? mask + 4 : mask;
    return *mask >= '0' && *mask < '0' + GPUS && !mask[1] ? *mask - '0' : -1;
}
