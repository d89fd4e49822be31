#include "runtime/learner/transport/reply.h"

static bool is_sound_step_record(const record *item, uint32_t units)
{
    switch (item->part) {
    case RECORD_OUTCOME:
        return item->value.size == sizeof(double) ||
               item->value.size == sizeof(double) + units * sizeof(unit_digest);
    case RECORD_DRAWS:
    case RECORD_METHOD:
    case RECORD_COMPLETE:
    case RECORD_WROTE:
    case RECORD_MISSING:
    case RECORD_KEPT:
        return true;
    case RECORD_ORIGIN:
        return item->value.size >= sizeof(origin);
    case RECORD_STANDBY:
        return item->value.size >= sizeof(standby_report);
    case RECORD_SAVED_AT_RESET:
    case RECORD_SAVED_AT_END:
        return item->env < units && is_one_value(item->value);
    case RECORD_STATE:
        return is_one_value(item->value);
    case RECORD_FORBIDDEN:
        return item->env < units;
    case RECORD_VERDICT:
        return item->env < units && item->value.size >= sizeof(replay_verdict);
    case RECORD_RESETS:
        return item->value.size == sizeof(timed_resets);
    default:
        return false;
    }
}

bool reply_read(vecenv_bytes message, uint32_t env_count, uint32_t unit_count, worker_reply *out)
{
    *out = (worker_reply){.records = {message.data, 0}, .step_records = message};
    for (bool is_step_record = false; message.size > 0;) {
        record next;
        if (!record_take(&message, &next) || next.env >= env_count) {
            return false;
        }
        /* They come after all of the parts. */
        is_step_record |= next.part >= VECENV_PART_COUNT;
        if (is_step_record ? !is_sound_step_record(&next, unit_count) : !is_one_value(next.value)) {
            return false;
        }
        if (next.part == RECORD_OUTCOME) {
            memcpy(&out->spent.seconds, next.value.data, sizeof out->spent.seconds);
        } else if (next.part == RECORD_RESETS) {
            memcpy(&out->spent.resets, next.value.data, sizeof out->spent.resets);
        } else if (!is_step_record) {
            out->records.size += out->step_records.size - message.size;
            out->step_records = message;
        }
        if (next.part == VECENV_PART_ERROR && out->error.size == 0) {
            out->error = next.value;
        }
    }
    return true;
}
