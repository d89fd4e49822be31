/* The learner's end of runtime/worker/reports.c. */
#include "runtime/learner/pool.h"

static segment_header *header_of(const vecenv_pool *pool)
{
    return pool->has_workers && is_owner(&pool->context) ? pool_segment_header(pool->segment)
                                                         : NULL;
}

int vecenv_open_reports(vecenv_pool *pool)
{
    int file = segment_create(SEGMENT_LABEL "-reports");
    supervisor_pass_reports(pool->supervisor, file);
    return file;
}

bool vecenv_has_reports(const vecenv_pool *pool)
{
    const segment_header *header = header_of(pool);
    return header && atomic_load(&header->reports) != pool->reports_seen;
}

void vecenv_mark_reports_seen(vecenv_pool *pool)
{
    const segment_header *header = header_of(pool);
    pool->reports_seen = header ? atomic_load(&header->reports) : 0;
}

bool vecenv_set_report_settings(vecenv_pool *pool, vecenv_bytes settings)
{
    segment_header *header = header_of(pool);
    if (header && settings.size <= sizeof header->settings) {
        memcpy(header->settings, settings.data, settings.size);
        atomic_store(&header->settings_size, (uint32_t)settings.size);
        atomic_fetch_add_explicit(&header->settings_version, 1, memory_order_release);
    }
    return settings.size <= sizeof header->settings;
}
