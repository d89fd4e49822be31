/* For libFuzzer: all that reads a message from the network. The input is frames, each after two
 * bytes of its length. */
#include <stdio.h>
#include <stdlib.h>

#include "net/server/validation.h"
#include "net/wire/libzmq.h"
#include "tests/fuzz/notes.h"

enum { MOST = 8, ENVS = 2 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

__attribute__((constructor)) static void load_libraries(void)
{
    text problem = {0};
    if (!libzmq_load(SYSTEM_LIBZMQ, &problem)) {
        fprintf(stderr, "%s\n", problem.data);
        exit(EXIT_FAILURE);
    }
}

/* Whatever is let through must be what a worker can read, with no pickle in it. */
static void check_command(enum message_kind kind, vecenv_bytes command)
{
    journal_entry entry;
    if (!entry_of_command(kind, command, ENVS, &entry)) {
        abort();
    }
    for (vecenv_bytes value; entry.operands.size > 0;) {
        if (!vecenv_take(&entry.operands, &value) || !is_plain_value(value, MAX_PLAIN_DEPTH)) {
            abort();
        }
    }
}

static void read_as_server(fields *item, message *given)
{
    static const char *const anything = "*";
    static vecenv_leaf leaf = {.dtype = VECENV_INT64, .row_size = sizeof(int64_t)};
    const vecenv_buffer names = {.data = (uint8_t *)&anything, .size = sizeof(const char *)};
    const rules own = {.env_count = ENVS,
                       .is_native = field_flag(item, "native"),
                       .action = &(space){.leaves = &leaf, .leaf_count = 1},
                       .allow_list = &(allow_list){names, names},
                       .seal = &(seal){0}};
    size_t op = field_choice(item, "op", command_names, COMMAND_SAVE + 1);
    vecenv_buffer out = {0};
    vecenv_bytes replay_log;
    text problem = {0};
    if (op == COMMAND_CONFIGURE && message_take_frame(given, &replay_log)) {
        if (validate_replay_log(&own, replay_log, &out, &problem) == VALID &&
            !is_plain_value(buffer_bytes(&out), MAX_PLAIN_DEPTH)) {
            abort();
        }
    } else if (op > COMMAND_CONFIGURE && op <= COMMAND_SAVE &&
               validate_command(&own, (enum message_kind)op, item, given, &out, &problem) ==
                   VALID) {
        check_command((enum message_kind)op, buffer_bytes(&out));
    }
    vecenv_buffer_free(&out);
}

/* Lets through more than a gateway does: any env, and any kind. */
static void read_step_records(fields *event)
{
    vecenv_buffer records = {0};
    vecenv_bytes in;
    vecenv_value token;
    vecenv_value env;
    vecenv_value kind;
    for (size_t left = field_list(event, "notes", &in);
         left > 0 && read_typed(&in, VECENV_LIST, &token) &&
         read_typed(&in, VECENV_INTEGER, &env) && read_typed(&in, VECENV_INTEGER, &kind) &&
         read_typed(&in, VECENV_BINARY, &token);
         left--) {
        record_append(&records, (uint32_t)env.integer, (uint32_t)kind.integer,
                      (vecenv_bytes){token.data, token.size});
    }
    read_as_learner(records, ENVS, field_flag(event, "native"));
    vecenv_buffer_free(&records);
}

static void read_as_client(fields *event)
{
    space observation = {0};
    read_step_records(event);
    notice_read(event, &(notice){0}, &(vecenv_bytes){0});
    if (space_parse(&observation, field_value(event, "description"), "observation_space") ==
        VECENV_OK) {
        slot_size(&observation, ENVS);
    }
    space_free(&observation);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    vecenv_bytes in = {data, size};
    vecenv_bytes frames[MOST];
    size_t count = 0;
    /* Each is a copy, so that a read past its end is seen. */
    for (const uint8_t *prefix; count < MOST && (prefix = bytes_take(&in, 2)); count++) {
        size_t length = (size_t)(prefix[0] << 8 | prefix[1]);
        length = length < in.size ? length : in.size;
        uint8_t *copy = malloc(length ? length : 1);
        memcpy(copy, bytes_take(&in, length), length);
        frames[count] = (vecenv_bytes){copy, length};
    }
    message given;
    text problem = {0};
    if (!message_read(&given, frames, count, UINT16_MAX, &problem)) {
        vecenv_bytes items;
        fields item;
        settings_read(&given.header, &(vecenv_config){0});
        for (size_t left = field_list(&given.header, "items", &items);
             left > 0 && fields_take(&items, &item); left--) {
            read_as_server(&item, &given);
            read_as_client(&item);
        }
    }
    while (count > 0) {
        free((void *)frames[--count].data);
    }
    return 0;
}
