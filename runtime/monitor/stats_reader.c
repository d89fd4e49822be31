/* Reads a pool's counters, in its learner or in any other process of the same user. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "ipc/container.h"
#include "runtime/cuda/nvml.h"
#include "runtime/monitor/stats_reader.h"
#include "runtime/os/memory.h"
#include "runtime/os/proc.h"
#include "runtime/protocol/describe.h"
#include "runtime/protocol/segment_layout.h"

static const double shortest_trend = 1;

typedef struct measured_worker {
    pid_t pid;
    memory_measurement last;
} measured_worker;

struct vecenv_stats_reader {
    /* Another process's pool is mapped only during a reading, so that its memory can be freed. */
    mapping control;
    ino_t inode;
    pid_t supervisor;
    uint32_t num_envs;
    uint32_t num_workers;
    vecenv_buffer descendants;
    measured_worker measured[];
};

vecenv_stats_reader *stats_reader_new(mapping control, pid_t supervisor, uint32_t num_envs,
                                      uint32_t num_workers)
{
    vecenv_stats_reader *self = calloc(1, sizeof *self + num_workers * sizeof(measured_worker));
    if (self) {
        *self = (vecenv_stats_reader){control, 0, supervisor, num_envs, num_workers, {0}};
    }
    return self;
}

/* -1 unless it is this user's. */
static int open_segment(pid_t supervisor, struct stat *file)
{
    int number = process_descriptor(supervisor, "/memfd:" SEGMENT_LABEL " ");
    number = number >= 0 ? number : process_descriptor(supervisor, "/dev/shm/" SEGMENT_LABEL ".");
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)supervisor, number);
    int segment = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (segment >= 0 && (fstat(segment, file) != 0 || file->st_uid != geteuid())) {
        descriptor_close(&segment);
    }
    return segment;
}

vecenv_stats_reader *vecenv_stats_open(pid_t supervisor, char release[VECENV_RELEASE_SIZE])
{
    segment_header header = {0};
    struct stat file = {0};
    int segment = open_segment(supervisor, &file);
    bool is_whole = segment >= 0 && pread(segment, &header, sizeof header, 0) == sizeof header;
    descriptor_close(&segment);
    snprintf(release, VECENV_RELEASE_SIZE, "%.*s", VECENV_RELEASE_SIZE - 1, header.release);
    if (!is_whole || strcmp(release, VECENV_VERSION) != 0 || header.num_workers == 0 ||
        header.num_workers > VECENV_MAX_WORKERS || header.num_envs < header.num_workers) {
        return NULL;
    }
    vecenv_stats_reader *self =
        stats_reader_new((mapping){0}, supervisor, header.num_envs, header.num_workers);
    if (self) {
        self->inode = file.st_ino;
    }
    return self;
}

static bool map_control(vecenv_stats_reader *self)
{
    struct stat file;
    int segment = open_segment(self->supervisor, &file);
    size_t size = channel_offset(self->num_workers, self->num_workers);
    bool is_mapped = segment >= 0 && file.st_ino == self->inode && (size_t)file.st_size >= size &&
                     segment_map_to_read(segment, size, &self->control) == 0;
    descriptor_close(&segment);
    return is_mapped;
}

void vecenv_stats_close(vecenv_stats_reader *self)
{
    if (self) {
        vecenv_buffer_free(&self->descendants);
    }
    free(self);
}

static void add_costs(vecenv_stats_reader *self, measured_worker *own,
                      const process_counters *process, gpu_processes *gpus, container map)
{
    double now = clock_now();
    uint64_t anonymous = memory_anonymous(process->pid) +
                         memory_anonymous_of_descendants(process->pid, &self->descendants);
    if (anonymous == 0) {
        return;
    }
    if (own->pid != process->pid || memory_is_due(&own->last, &self->descendants)) {
        own->pid = process->pid;
        memory_measure(&own->last, process->pid, process->inherited, &self->descendants, anonymous,
                       self->num_workers);
    }
    map_integer(map, "private_bytes", (int64_t)memory_estimate(own->last, anonymous));
    map_integer(map, "anonymous_bytes", (int64_t)anonymous);
    map_real(map, "cpu_seconds", process_cpu_seconds(process->pid));
    map_real(map, "queued_seconds", process_sched_times(process->pid).queued);
    if (process->settled_at > 0 && now - process->settled_at >= shortest_trend) {
        map_real(map, "memory_growth",
                 ((double)anonymous - (double)process->settled_anonymous) /
                     (now - process->settled_at));
    }
    uint64_t gpu_bytes = gpu_bytes_of(gpus, process->pid);
    for (size_t i = 0; i < pid_count(&self->descendants); i++) {
        gpu_bytes += gpu_bytes_of(gpus, pid_at(&self->descendants, i));
    }
    if (gpu_bytes > 0) {
        map_integer(map, "gpu_bytes", (int64_t)gpu_bytes);
    }
}

static const char *state_of(const shared_channel *channel, const process_counters *process,
                            bool may_look)
{
    if (process->pid <= 0) {
        return process->is_given_up ? "gone" : "down";
    }
    if (may_look && process_is_stopped(process->pid)) {
        return "stopped";
    }
    const shared_status *status = &channel->status;
    return vecenv_phase_name(current_phase(status));
}

/* If `gpus` is NULL, the worker's memory and CPU time are left out. */
static void add_worker(vecenv_stats_reader *self, uint32_t index, gpu_processes *gpus,
                       container map)
{
    const shared_channel *channel = channel_at(self->control, index, self->num_workers);
    const worker_counters *counts = &channel->counters;
    process_counters process = channel->process;
    uint32_t first_env = first_env_of(index, self->num_workers, self->num_envs);
    map_integer(map, "pid", process.pid);
    map_integer(map, "first_env", first_env);
    map_integer(map, "env_count", env_count_of(index, self->num_workers, self->num_envs));
    map_string(map, "state", state_of(channel, &process, gpus != NULL));
    map_real(map, "state_seconds", process.stuck);
    map_integer(map, "restarts", process.starts > 0 ? process.starts - 1 : 0);
    map_integer(map, "steps", (int64_t)counts->steps);
    map_span(map, "acceleration", VECENV_STRING,
             (vecenv_bytes){(const uint8_t *)channel->acceleration,
                            strnlen(channel->acceleration, sizeof channel->acceleration)});
    map_integer(map, "resets", (int64_t)counts->resets);
    map_real(map, "busy_seconds", counts->busy_seconds);
    map_real(map, "step_seconds", counts->step_seconds);
    map_real(map, "reset_seconds", counts->reset_seconds);
    map_real(map, "delay_seconds", counts->delay_seconds);
    vecenv_write(map_add(map, "step_times"), &(vecenv_value){.type = VECENV_ARRAY,
                                                             .dtype = VECENV_INT64,
                                                             .ndim = 1,
                                                             .shape = {TIME_BUCKETS},
                                                             .data = counts->step_times});
    if (gpus && process.pid > 0) {
        add_costs(self, &self->measured[index], &process, gpus, map);
    }
}

static void add_faults(const fault_history *counters, double now, container map)
{
    uint64_t count = counters->count;
    map_integer(map, "faults", (int64_t)count);
    container list = list_begin(map_add(map, "recent_faults"));
    for (uint64_t left = count < RECENT_FAULTS ? count : RECENT_FAULTS; left > 0; left--) {
        size_t place = (count - left) % RECENT_FAULTS;
        const notice *death = &counters->recent[place].death;
        container fault = map_begin(list_add(list));
        map_real(fault, "seconds_ago", now - counters->recent[place].at);
        map_integer(fault, "status", fault_status_of(death));
        map_integer(fault, "worker", death->worker);
        map_integer(fault, "pid", death->pid);
        map_integer(fault, "signal", death->signal);
        map_integer(fault, "exit_code", death->cause == CAUSE_NO_FORK ? -1 : death->exit_code);
        map_string(fault, "phase", vecenv_phase_name((vecenv_phase)death->phase));
    }
}

/* The wait for the current batch has no cause yet. It is reported apart, so that the sums only
 * grow. */
static void add_times(const pool_counters *counts, double now, bool is_learner_stopped,
                      container map)
{
    double own_until = counts->entered > 0 && !is_learner_stopped ? counts->entered : now;
    double settled = counts->inside - counts->unsettled;
    bool has_begun = counts->began > 0;
    map_real(map, "seconds", has_begun ? now - counts->began : 0);
    map_real(map, "quiet_seconds", has_begun ? now - counts->moved_at : 0);
    map_real(map, "waiting_seconds", counts->unsettled + later(now - own_until, 0));
    map_integer(map, "steps", (int64_t)counts->steps);
    map_real(map, "learner_seconds",
             has_begun ? later(own_until - counts->began - counts->inside, 0) : 0);
    map_real(map, "env_seconds", counts->env);
    map_real(map, "slowest_seconds", counts->slowest);
    map_real(map, "transport_seconds", later(settled - counts->env - counts->slowest, 0));
    map_real(map, "reset_seconds", counts->resets);
}

static void add_pool(vecenv_stats_reader *self, bool with_costs, vecenv_buffer *out)
{
    const segment_header *header = (const segment_header *)self->control.base;
    pool_counters counts = header->counters;
    double now = clock_now();
    container map = map_begin(out);
    map_string(map, "role",
               header->role == ROLE_LOCAL    ? "local"
               : header->role == ROLE_CLIENT ? "client"
                                             : "served");
    map_span(
        map, "env", VECENV_BINARY,
        (vecenv_bytes){(const uint8_t *)header->env, strnlen(header->env, sizeof header->env)});
    map_integer(map, "supervisor", self->supervisor);
    map_integer(map, "num_envs", self->num_envs);
    map_integer(map, "num_workers", self->num_workers);
    map_integer(map, "batch_size", header->batch_size);
    map_integer(map, "cores", header->cores);
    add_faults(&header->faults, now, map);

    /* Pids from another namespace or another machine would name unrelated processes here. */
    bool knows_learner = with_costs && header->faults.writer == self->supervisor;
    bool knows_workers = knows_learner && header->role != ROLE_CLIENT;
    bool is_learner_stopped = knows_learner && process_is_stopped(header->learner);
    add_times(&counts, now, is_learner_stopped, map);
    map_integer(map, "is_learner_stopped", is_learner_stopped);
    map_real(map, "learner_cpu_seconds",
             knows_learner ? process_sched_times(header->learner).running : 0);

    gpu_processes gpus = {0};
    container workers = list_begin(map_add(map, "workers"));
    for (uint32_t i = 0; i < self->num_workers; i++) {
        add_worker(self, i, knows_workers ? &gpus : NULL, map_begin(list_add(workers)));
    }
    vecenv_buffer_free(&gpus.processes);
}

bool vecenv_read_counters(vecenv_stats_reader *self, bool with_costs, vecenv_buffer *out)
{
    bool is_own = self->control.base != NULL;
    if (!is_own && !map_control(self)) {
        return false;
    }
    add_pool(self, with_costs, out);
    if (!is_own) {
        segment_unmap(&self->control);
    }
    return true;
}
