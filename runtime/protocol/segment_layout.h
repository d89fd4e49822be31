/* The layout of a pool's shared-memory segment:
 *
 *   header | one channel for each worker | slots
 *
 * A worker maps the header, its own channel and the slots, and may write anything there as it dies.
 * So nothing read from the segment is trusted: at worst it delays a wake-up or fails a check.
 */
#ifndef RUNTIME_PROTOCOL_SEGMENT_LAYOUT_H
#define RUNTIME_PROTOCOL_SEGMENT_LAYOUT_H

#include "ipc/clock.h"
#include "ipc/segment.h"
#include "ipc/stream.h"
#include "ipc/wait.h"
#include "runtime/os/names.h"
#include "runtime/protocol/counters.h"

#define SEGMENT_LABEL "vecenv"
/* Not just 1, so that a stray write is unlikely to set a flag. */
#define FLAG_IS_SET 0x6f726472U

enum { SEGMENT_HEADER_SIZE = SEGMENT_ALIGNMENT, NO_ENV = -1, REPORT_SETTINGS_SIZE = 32 << 10 };

typedef struct segment_header {
    /* Written once by the learner, for a process that finds the segment and wants its counters. */
    char release[VECENV_RELEASE_SIZE]; /* first in every release */
    char env[64];
    uint32_t role;
    uint32_t cores;
    uint32_t batch_size;
    uint32_t num_envs;
    uint32_t num_workers;
    int32_t learner;
    spin_style spin;

    /* Workers sleep on this. The learner notifies it, and so does the supervisor at shutdown. */
    alignas(CACHE_LINE) eventcount workers;

    /* The learner sleeps on this, and the supervisor and the workers notify it. Before it sleeps,
     * the learner sets `awaited` to the number of replies that it needs, so that only the last one
     * wakes it. */
    alignas(CACHE_LINE) eventcount learner_wakeup;
    _Atomic int32_t awaited;

    /* Bumped by the supervisor, so that the learner need not poll its socket on every step. */
    alignas(CACHE_LINE) _Atomic uint32_t notices;
    _Atomic int32_t learner_core;      /* written by the learner */
    _Atomic uint32_t reports;          /* bumped by a worker that has written one */
    _Atomic uint32_t settings_version; /* bumped by the learner once it has written `settings` */

    alignas(CACHE_LINE) pool_counters counters;
    alignas(CACHE_LINE) fault_history faults;
    _Atomic uint32_t settings_size;
    uint8_t settings[REPORT_SETTINGS_SIZE]; /* see vecenv_set_report_settings */
} segment_header;

_Static_assert(sizeof(segment_header) <= SEGMENT_HEADER_SIZE, "the channels follow the header");

/* Written by the worker alone, once the supervisor has cleared it for a new process. */
typedef struct shared_status {
    _Atomic uint32_t beat;
    _Atomic uint32_t activity; /* changes whenever a deadline starts over */
    _Atomic uint32_t phase;
    _Atomic int32_t env;         /* within the worker, or NO_ENV */
    _Atomic uint32_t exit_cause; /* a death_cause, if the worker or its guard ends it on purpose */
    _Atomic uint32_t replaying;
    _Atomic uint32_t saving; /* a checkpoint is being taken, to which no deadline applies */
    _Atomic int32_t beat_thread;
    _Atomic uint64_t steps;
    _Atomic uint32_t stack_copies; /* odd while a forked copy is writing the stack */
    _Atomic uint32_t paused;       /* FLAG_IS_SET while it waits for a person at a debugger */
    _Atomic double pause_changed_at;
} shared_status;

static inline vecenv_phase current_phase(const shared_status *status)
{
    return atomic_load(&status->replaying) ? VECENV_PHASE_REPLAY : atomic_load(&status->phase);
}

/* The seconds that count against a deadline, of `seconds` that have passed: none from before the
 * end of a pause. */
static inline double unpaused(const shared_status *status, double seconds)
{
    if (atomic_load(&status->paused) == FLAG_IS_SET) {
        return 0;
    }
    double since = clock_now() - atomic_load(&status->pause_changed_at);
    return since >= 0 && since < seconds ? since : seconds;
}

enum { MAX_OFFSETS = 16, ACCELERATION_TEXT_SIZE = 768 };

/* A worker's offsets in the files that it writes, after `position` commands. */
typedef struct file_offsets {
    uint64_t position;
    struct {
        uint64_t inode;
        int64_t offset;
        int64_t descriptor;
    } files[MAX_OFFSETS];
} file_offsets;

typedef struct shared_channel {
    alignas(CACHE_LINE) shared_status status;

    alignas(CACHE_LINE) _Atomic uint32_t
        admitted;             /* learner: the generation that the rings are ready for, plus 1 */
    _Atomic uint32_t closing; /* supervisor: FLAG_IS_SET */
    _Atomic uint32_t kill_pending;   /* supervisor: FLAG_IS_SET */
    _Atomic uint32_t worker_asleep;  /* worker */
    _Atomic int32_t worker_core;     /* worker */
    _Atomic uint32_t learner_asleep; /* set by the learner, cleared by the worker */
    _Atomic uint64_t
        ceiling; /* supervisor: it should retire before it holds this many anonymous bytes; or 0 */

    _Atomic uint32_t lacks_standby_room; /* supervisor */

    ring_shared commands;
    ring_shared replies;

    alignas(CACHE_LINE) process_counters process;
    alignas(CACHE_LINE) worker_counters counters;
    char acceleration[ACCELERATION_TEXT_SIZE]; /* worker */

    /* Written by a worker, for its replacement to read. */
    alignas(CACHE_LINE) file_offsets offsets[2]; /* the last two positions */
    name_list kept; /* backup files that the learner has yet to hear of */

    /* Set by the worker if one of its envs forbids replay. It stays set for the replacements. */
    _Atomic uint32_t forbids_replay;
} shared_channel;

enum { CHANNEL_HEAD_SIZE = 8192 };
_Static_assert(sizeof(shared_channel) <= CHANNEL_HEAD_SIZE, "the ring data follows the head");

/* Large rings carry large messages with few wake-ups, but the rings of many workers must not add up
 * to much memory. */
static inline size_t ring_capacity(uint32_t num_workers)
{
    size_t capacity = 256 << 10;
    while (capacity > (16 << 10) && capacity * num_workers > (1 << 20)) {
        capacity /= 2;
    }
    return capacity;
}

static inline size_t channel_size(uint32_t num_workers)
{
    return CHANNEL_HEAD_SIZE + 2 * ring_capacity(num_workers);
}

/* With worker == num_workers, this is where the slots begin. */
static inline size_t channel_offset(uint32_t worker, uint32_t num_workers)
{
    return SEGMENT_HEADER_SIZE + worker * round_up(channel_size(num_workers), SEGMENT_ALIGNMENT);
}

/* `control` maps the header and all channels. */
static inline shared_channel *channel_at(mapping control, uint32_t worker, uint32_t num_workers)
{
    return (shared_channel *)(control.base + channel_offset(worker, num_workers));
}

static inline uint8_t *command_bytes(shared_channel *channel)
{
    return (uint8_t *)channel + CHANNEL_HEAD_SIZE;
}

static inline uint8_t *reply_bytes(shared_channel *channel, size_t capacity)
{
    return command_bytes(channel) + capacity;
}

/* Only the last of the replies that the learner awaits wakes it, unless this one is `urgent`. */
static inline void wake_learner(segment_header *header, shared_channel *channel, bool urgent)
{
    eventcount_fence();
    _Atomic uint32_t *asleep = &channel->learner_asleep;
    if (atomic_load_explicit(asleep, memory_order_relaxed) && atomic_exchange(asleep, 0) &&
        (atomic_fetch_sub(&header->awaited, 1) <= 1 || urgent)) {
        eventcount_notify(&header->learner_wakeup, WAKE_ALL);
    }
}

/* After a notice is posted. */
static inline void alert_learner(segment_header *header)
{
    atomic_fetch_add(&header->notices, 1);
    eventcount_notify(&header->learner_wakeup, WAKE_ALL);
}

/* Updates the counters for a notice. Its sender does this, so that `vecenv top` is current even
 * while the learner is too busy to read notices. */
static inline void counters_take_notice(mapping control, uint32_t num_workers, const notice *news)
{
    process_counters *process = &channel_at(control, news->worker, num_workers)->process;
    fault_history *faults = &((segment_header *)control.base)->faults;
    if (news->kind == NOTICE_SPAWNED) {
        *process =
            (process_counters){.pid = news->pid, .starts = process->starts + !process->is_retrying};
    } else if (news->kind == NOTICE_DIED) {
        *process = (process_counters){.starts = process->starts,
                                      .is_given_up = news->gave_up,
                                      .is_retrying = is_failed_attempt(news->cause)};
    }
    if (news->kind == NOTICE_DIED && news->cause != CAUSE_RECYCLED &&
        !is_failed_attempt(news->cause)) {
        size_t place = faults->count % RECENT_FAULTS;
        faults->recent[place].at = clock_now();
        faults->recent[place].death = *news;
        faults->count++;
    }
}

/* Opens a worker's end of its rings. False until the learner has cleared them for this
 * generation. */
static inline bool channel_join(shared_channel *channel, uint32_t num_workers, uint32_t generation,
                                stream *end)
{
    /* Pairs with the learner's release store, after it has cleared the rings. */
    if (atomic_load_explicit(&channel->admitted, memory_order_acquire) != generation + 1) {
        return false;
    }
    size_t capacity = ring_capacity(num_workers);
    stream_open(end, ring_writer(&channel->replies, reply_bytes(channel, capacity), capacity),
                ring_reader(&channel->commands, command_bytes(channel), capacity), generation);
    return true;
}

static inline uint32_t wake_group(uint32_t worker)
{
    return 1U << (worker % 32);
}

/* Workers hold consecutive envs, and the first few hold one more. So any run of workers, such as a
 * server's, divides its own envs just as the whole pool does. */
static inline uint32_t first_env_of(uint32_t worker, uint32_t num_workers, uint32_t num_envs)
{
    uint32_t fuller = num_envs % num_workers;
    return worker * (num_envs / num_workers) + (worker < fuller ? worker : fuller);
}

static inline uint32_t env_count_of(uint32_t worker, uint32_t num_workers, uint32_t num_envs)
{
    return num_envs / num_workers + (worker < num_envs % num_workers);
}

static inline uint32_t worker_of(uint32_t env, uint32_t num_workers, uint32_t num_envs)
{
    uint32_t fewest = num_envs / num_workers;
    uint32_t fuller = num_envs % num_workers;
    return env < fuller * (fewest + 1) ? env / (fewest + 1) : (env - fuller) / fewest;
}

#endif
