/* What passes between a binding's worker and its learner beside the commands: reports, such as log
 * records, go one way, and the settings that choose them go the other. */
#include <stdlib.h>

#include "runtime/os/proc.h"
#include "runtime/worker/worker.h"

void vecenv_worker_set_reporter(vecenv_worker *worker, vecenv_reporter reporter)
{
    worker->port.reporter = reporter;
    reports_take_settings(&worker->port);
}

void reports_take_settings(worker_port *port)
{
    const segment_header *header = port->header;
    /* Pairs with vecenv_set_report_settings. */
    uint32_t version = atomic_load_explicit(&header->settings_version, memory_order_acquire);
    if (version != port->settings_version && port->reporter.take_settings) {
        port->settings_version = version;
        size_t size = atomic_load(&header->settings_size);
        size = size < sizeof header->settings ? size : 0;
        port->reporter.take_settings(port->reporter.self, (vecenv_bytes){header->settings, size});
    }
}

bool vecenv_worker_report(vecenv_worker *worker, int file, vecenv_bytes report)
{
    /* A call that writes is not replayed, but one that only reports must be. */
    bool is_whole = write_uncounted(file, report.data, report.size) == (ssize_t)report.size;
    atomic_fetch_add(&worker->port.header->reports, 1);
    return is_whole;
}

vecenv_activity vecenv_worker_activity(const vecenv_worker *worker)
{
    const shared_status *status = &worker->port.channel->status;
    return (vecenv_activity){.env = atomic_load(&status->env),
                             .phase = current_phase(status),
                             .restarts = worker->port.spec.restarts};
}

void vecenv_worker_pause(vecenv_worker *worker, bool is_paused)
{
    shared_status *status = &worker->port.channel->status;
    double now = clock_now();
    /* A replay will not wait for the person, so their time does not count as the envs' work. */
    worker->began += is_paused ? 0 : now - atomic_load(&status->pause_changed_at);
    atomic_store(&status->pause_changed_at, now);
    atomic_store(&status->paused, is_paused ? FLAG_IS_SET : 0);
}
