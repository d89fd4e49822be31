/* `--metrics` serves the pools' counters at `/metrics`, in Prometheus's text format.
 *
 * It takes an address or a port. It is plain HTTP with no key, so whoever reaches it can read it. A
 * pool's series have the labels `pool` and `env`, and end when it closes. A worker's also have
 * `worker`.
 *
 * - `vecenv_pools` is how many are open.
 * - After `vecenv_pool_` come `envs`, `steps_total`, `faults_total`, `quiet_seconds`,
 *   `waiting_seconds` for the batch under way, and the four shares: `client_seconds_total`,
 *   `env_seconds_total`, `slowest_seconds_total` and `transport_seconds_total`.
 * - After `vecenv_worker_` come `steps_total`, `restarts_total`, `busy_seconds_total`,
 *   `reset_seconds_total`, `cpu_seconds_total`, `state` (in a label), `state_seconds`,
 *   `private_bytes`, `gpu_bytes`, and the histogram `step_seconds`.
 */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "net/server/server.h"

/* So that a worker has 16 buckets, each 4 times as wide as the last. */
enum { BUCKETS_MERGED = 2 * BUCKETS_AN_OCTAVE, LABELS_SIZE = 320 };

typedef struct metric {
    const char *name;
    const char *key; /* in runtime/monitor/stats_reader.c */
    const char *help;
} metric;

/* Those that end in _total are counters, and the others gauges. */
static const metric of_pools[] = {
    {"pool_envs", "num_envs", "Envs in the pool"},
    {"pool_steps_total", "steps", "Env steps, autoresets included"},
    {"pool_faults_total", "faults", "Workers that died"},
    {"pool_client_seconds_total", "learner_seconds", "Time spent waiting for the client"},
    {"pool_env_seconds_total", "env_seconds", "Time spent on the average worker's envs"},
    {"pool_slowest_seconds_total", "slowest_seconds", "Time spent waiting for the slowest worker"},
    {"pool_transport_seconds_total", "transport_seconds", "Time spent on transport and switching"},
    {"pool_waiting_seconds", "waiting_seconds", "Time spent so far on the batch under way"},
    {"pool_quiet_seconds", "quiet_seconds", "Time since a batch was last finished"},
};
static const metric of_workers[] = {
    {"worker_steps_total", "steps", "Env steps, autoresets included"},
    {"worker_restarts_total", "restarts", "Replacements"},
    {"worker_busy_seconds_total", "busy_seconds", "Time spent on commands"},
    {"worker_reset_seconds_total", "reset_seconds", "The part of it spent on resets"},
    {"worker_cpu_seconds_total", "cpu_seconds", "CPU time of its present process"},
    {"worker_state_seconds", "state_seconds", "Time since it last began something"},
    {"worker_private_bytes", "private_bytes", "Memory that its end would free"},
    {"worker_gpu_bytes", "gpu_bytes", "GPU memory, where NVML can tell"},
};
static const metric worker_state = {"worker_state", "state", "1 for the state that it is in"};
static const metric step_times = {"worker_step_seconds", "step_times", "Time to step its envs"};

__attribute__((format(printf, 2, 3))) static void print(vecenv_buffer *out, const char *format, ...)
{
    char line[2 * LABELS_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    buffer_append(out, line, strlen(line));
}

static void print_head(vecenv_buffer *out, const metric *own)
{
    const char *type = strstr(own->name, "_total") ? "counter" : "gauge";
    print(out, "# HELP vecenv_%s %s\n# TYPE vecenv_%s %s\n", own->name, own->help, own->name,
          own == &step_times ? "histogram" : type);
}

static void print_histogram(vecenv_buffer *out, fields *worker, const char *labels)
{
    vecenv_value times;
    vecenv_bytes in = field_value(worker, step_times.key);
    vecenv_read(&in, &times);
    unsigned long long count = 0;
    for (int bucket = 1; bucket <= TIME_BUCKETS; bucket++) {
        uint64_t own;
        memcpy(&own, (const uint8_t *)times.data + (size_t)(bucket - 1) * sizeof own, sizeof own);
        count += own;
        if (bucket % BUCKETS_MERGED == 0 && bucket < TIME_BUCKETS) {
            print(out, "vecenv_%s_bucket{%s,le=\"%g\"} %llu\n", step_times.name, labels,
                  ldexp(1, MIN_OCTAVE + bucket / BUCKETS_AN_OCTAVE), count);
        }
    }
    print(out, "vecenv_%s_bucket{%s,le=\"+Inf\"} %llu\n", step_times.name, labels, count);
    print(out, "vecenv_%s_sum{%s} %.15g\n", step_times.name, labels,
          field_real(worker, "step_seconds"));
    print(out, "vecenv_%s_count{%s} %llu\n", step_times.name, labels, count);
}

static void print_sample(vecenv_buffer *out, const metric *own, fields *map, const char *labels)
{
    if (own == &step_times) {
        print_histogram(out, map, labels);
    } else if (own == &worker_state) {
        vecenv_bytes state = field_span(map, own->key, VECENV_STRING);
        print(out, "vecenv_%s{%s,state=\"%.*s\"} 1\n", own->name, labels, (int)state.size,
              (const char *)state.data);
    } else if (field_value(map, own->key).size > 0) {
        print(out, "vecenv_%s{%s} %.15g\n", own->name, labels, field_real(map, own->key));
    }
}

static void label_pool(const session *own, fields *pool, char labels[LABELS_SIZE])
{
    vecenv_bytes env = field_span(pool, "env", VECENV_BINARY);
    char *end = labels + snprintf(labels, LABELS_SIZE, "pool=\"%llu\",env=\"",
                                  (unsigned long long)own->number);
    for (const uint8_t *byte = env.data; byte < env.data + env.size; byte++) {
        *end++ = (char)(*byte < ' ' || *byte > '~' || *byte == '"' || *byte == '\\' ? '_' : *byte);
    }
    memcpy(end, "\"", 2);
}

/* The format wants all samples of a metric together. */
static void print_metric(const server *self, vecenv_bytes pools, const metric *own, bool by_worker,
                         vecenv_buffer *out)
{
    print_head(out, own);
    fields pool;
    for (const session *at = self->sessions; at; at = at->next) {
        if (at->state != SESSION_RUNNING || !fields_take(&pools, &pool)) {
            continue;
        }
        char labels[LABELS_SIZE];
        label_pool(at, &pool, labels);
        size_t size = strlen(labels);
        if (!by_worker) {
            print_sample(out, own, &pool, labels);
        }
        vecenv_bytes workers;
        fields worker;
        size_t count = by_worker ? field_list(&pool, "workers", &workers) : 0;
        for (size_t index = 0; index < count && fields_take(&workers, &worker); index++) {
            snprintf(labels + size, sizeof labels - size, ",worker=\"%zu\"", index);
            print_sample(out, own, &worker, labels);
        }
    }
}

void metrics_write(const server *self, vecenv_buffer *out)
{
    static const metric pool_count = {"pools", NULL, "Pools that are open"};
    vecenv_buffer counters = {0};
    size_t count = 0;
    for (const session *at = self->sessions; at; at = at->next) {
        vecenv_stats_reader *stats_reader =
            at->state == SESSION_RUNNING ? vecenv_pool_stats(at->pool) : NULL;
        if (stats_reader) {
            vecenv_read_counters(stats_reader, true, &counters);
            count++;
        }
        out->failed |= at->state == SESSION_RUNNING && !stats_reader;
    }
    out->failed |= counters.failed;
    vecenv_bytes pools = out->failed ? (vecenv_bytes){0} : buffer_bytes(&counters);
    print_head(out, &pool_count);
    print(out, "vecenv_pools %zu\n", count);
    for (size_t i = 0; i < sizeof of_pools / sizeof of_pools[0]; i++) {
        print_metric(self, pools, &of_pools[i], false, out);
    }
    for (size_t i = 0; i < sizeof of_workers / sizeof of_workers[0]; i++) {
        print_metric(self, pools, &of_workers[i], true, out);
    }
    print_metric(self, pools, &worker_state, true, out);
    print_metric(self, pools, &step_times, true, out);
    vecenv_buffer_free(&counters);
}
