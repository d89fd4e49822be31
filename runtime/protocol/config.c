#include "runtime/protocol/config.h"

#include <math.h>
#include <unistd.h>

#include "ipc/container.h"
#include "runtime/os/text.h"

/* Checking */

static bool check_option(const option_spec *option, const vecenv_config *config, text *problem)
{
    const void *field = (const char *)config + option->offset;
    if (option->kind == OPTION_SECONDS && !(*(const double *)field >= 0)) {
        say(problem, "%s must be a number of seconds, not %g", option->field,
            *(const double *)field);
        return false;
    }
    if (option->kind != OPTION_COUNT && option->kind != OPTION_CHOICE) {
        return true;
    }
    uint32_t number = *(const uint32_t *)field;
    uint32_t most = option->most ? option->most : UINT32_MAX;
    for (uint32_t i = 0; option->choices && option->choices[i]; i++) {
        most = i;
    }
    if ((number < option->least || number > most) && !(option->is_optional && number == 0)) {
        say(problem, "%s must be from %u to %u, not %u", option->field, option->least, most,
            number);
        return false;
    }
    return true;
}

/* The rules that one row of the table cannot state. */
static const char *broken_rule(const vecenv_config *config)
{
    vecenv_bytes options = config->options;
    if (config->num_workers > VECENV_MAX_WORKERS) {
        return "a pool can have 16,384 workers at most; set num_workers to pack the envs";
    }
    if (config->batch_size > config->num_envs) {
        return "batch_size must not be above num_envs";
    }
    if (config->replay && !(config->replay_bytes > 0 && config->replay_seconds > 0)) {
        return "replay_bytes and replay_seconds must be positive";
    }
    if (config->crash_dir && !config->replay) {
        return "crash_dir needs replay, since a record is made from the journal";
    }
    if (config->env && options.size > 0 &&
        !(is_one_value(options) && read_typed(&options, VECENV_MAP, &(vecenv_value){0}))) {
        return "the options must be one encoded map";
    }
    if (!config->servers) {
        return NULL;
    }
    if (!(config->server_timeout > 0 && config->reconnect_timeout > 0)) {
        return "server_timeout and reconnect_timeout must be positive";
    }
    if (!config->key_file != !config->server_key_file) {
        return "CURVE needs both this client's secret key and the servers' public key";
    }
    if (config->options.size > 1) {
        return "a remote env's options are its server's to give, with --option";
    }
    return config->crash_dir ? "a remote pool cannot save crash records" : NULL;
}

bool config_check(const vecenv_config *config, text *problem)
{
    for (const option_spec *option = option_table; option->name; option++) {
        if (option->field && !check_option(option, config, problem)) {
            return false;
        }
    }
    const char *rule = broken_rule(config);
    if (rule) {
        say(problem, "%s", rule);
    }
    return !rule;
}

/* Encoding */

void option_write(const option_spec *option, const vecenv_config *config, vecenv_buffer *out)
{
    const void *field = (const char *)config + option->offset;
    switch (option->kind) {
    case OPTION_SWITCH:
        write_boolean(out, *(const bool *)field);
        break;
    case OPTION_COUNT:
    case OPTION_CHOICE:
        write_integer(out, *(const uint32_t *)field);
        break;
    case OPTION_SIZE: {
        uint64_t size = *(const uint64_t *)field;
        write_integer(out, size < INT64_MAX ? (int64_t)size : INT64_MAX);
        break;
    }
    case OPTION_SECONDS:
        vecenv_write(out, &(vecenv_value){.type = VECENV_REAL, .real = *(const double *)field});
        break;
    default:
        if (*(const char *const *)field) {
            write_name(out, *(const char *const *)field);
        } else {
            write_none(out);
        }
    }
}

bool option_read(const option_spec *option, vecenv_config *config, vecenv_bytes encoded)
{
    void *field = (char *)config + option->offset;
    vecenv_value value;
    if (!vecenv_read(&(vecenv_bytes){encoded.data, encoded.size}, &value) || is_none(encoded)) {
        return true;
    }
    bool is_integer = value.type == VECENV_INTEGER;
    switch (option->kind) {
    case OPTION_SWITCH:
        *(bool *)field = value.type == VECENV_BOOLEAN && value.integer;
        return value.type == VECENV_BOOLEAN;
    case OPTION_COUNT:
    case OPTION_CHOICE:
        *(uint32_t *)field = is_integer ? (uint32_t)value.integer : 0;
        return is_integer && value.integer >= 0 && value.integer <= UINT32_MAX;
    case OPTION_SIZE:
        *(uint64_t *)field = is_integer ? (uint64_t)value.integer : 0;
        return is_integer && value.integer >= 0;
    case OPTION_SECONDS:
        *(double *)field = is_integer                  ? (double)value.integer
                           : value.type == VECENV_REAL ? value.real
                                                       : NAN;
        return !isnan(*(double *)field);
    default:
        *(const char **)field = read_name(&encoded);
        return *(const char **)field != NULL;
    }
}

const char *vecenv_config_read(vecenv_config *config, vecenv_bytes map)
{
    vecenv_bytes value;
    for (const option_spec *option = option_table; option->name; option++) {
        if (option->field && vecenv_find(map, option->name, &value) &&
            !option_read(option, config, value)) {
            return option->name;
        }
    }
    return NULL;
}

void vecenv_describe_options(vecenv_buffer *out)
{
    const vecenv_config defaults = vecenv_default_config();
    container rows = list_begin(out);
    for (const option_spec *option = option_table; option->name; option++) {
        container row = map_begin(list_add(rows));
        map_string(row, "name", option->name);
        map_integer(row, "kind", option->kind);
        map_integer(row, "least", option->least);
        map_integer(row, "most", option->most);
        map_flag(row, "is_optional", option->is_optional);
        map_flag(row, "is_server_flag", option->is_server_flag);
        map_string(row, "help", option->help);
        container choices = list_begin(map_add(row, "choices"));
        for (size_t i = 0; option->choices && option->choices[i]; i++) {
            write_string(list_add(choices), option->choices[i]);
        }
        if (option->field) {
            map_string(row, "field", option->field);
            option_write(option, &defaults, map_add(row, "c_default"));
        }
    }
}

/* From the learner to its supervisor: a map of the options, and then the env's own. */

bool config_send(mailbox *box, launch_header header, const vecenv_config *config)
{
    vecenv_buffer tail = {0};
    container map = map_begin(&tail);
    for (const option_spec *option = option_table; option->name; option++) {
        if (option->field) {
            option_write(option, config, map_add(map, option->name));
        }
    }
    buffer_append(&tail, config->options.data, config->options.size);
    memcpy(header.version, VECENV_VERSION, sizeof VECENV_VERSION);
    mailbox_post(box, &header, sizeof header, buffer_bytes(&tail));
    bool is_sent = !tail.failed && !mailbox_out_of_memory(box);
    vecenv_buffer_free(&tail);
    return is_sent;
}

bool config_receive(mailbox *box, pid_t parent, launch_header *header, vecenv_config *config,
                    vecenv_buffer *storage)
{
    vecenv_bytes tail;
    while (!mailbox_take(box, header, sizeof *header, &tail)) {
        if (box->socket < 0 || box->peer_gone || mailbox_out_of_memory(box) ||
            getppid() != parent) {
            return false;
        }
        mailbox_wait(box, -1, 0.1);
        mailbox_exchange(box);
    }
    buffer_append(storage, tail.data, tail.size);
    *config = (vecenv_config){.size = sizeof *config, .options = buffer_bytes(storage)};
    vecenv_bytes map;
    return strncmp(header->version, VECENV_VERSION, sizeof header->version) == 0 &&
           vecenv_take(&config->options, &map) && !vecenv_config_read(config, map);
}
