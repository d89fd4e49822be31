/* What the server makes of a client's bytes, before any worker sees them. */
#include "net/server/validation.h"
#include "net/wire/libzmq.h"
#include "tests/c/support.h"

TestSuite(wire, .timeout = TIME_LIMIT);

static const char *refusal_of(vecenv_bytes header, size_t frames, uint64_t longest)
{
    static vecenv_bytes all[MAX_FRAMES + 1];
    all[0] = header;
    const char *code = message_read(&(message){0}, all, frames, longest, &(text){0});
    return code ? code : "";
}

Test(wire, a_header_is_taken_whole_or_not_at_all)
{
    vecenv_buffer out = {0};
    map_envelope(map_begin(&out), "ping", (const uint8_t *)"sixteen bytes...");
    vecenv_bytes whole = buffer_bytes(&out);
    cr_assert_str_eq(refusal_of(whole, MAX_FRAMES, whole.size), "");
    cr_assert_str_eq(refusal_of(whole, MAX_FRAMES + 1, whole.size), "too_large");
    cr_assert_str_eq(refusal_of(whole, 1, whole.size - 1), "too_large");
    for (size_t size = 0; size < whole.size; size++) {
        cr_assert_str_eq(refusal_of((vecenv_bytes){whole.data, size}, 1, 99), "malformed");
    }
    vecenv_buffer_free(&out);
}

Test(wire, nesting_has_its_stated_limit)
{
    for (int depth = 60; depth < 70; depth++) {
        vecenv_buffer out = {0};
        container header = map_begin(&out);
        map_envelope(header, "hello", NULL);
        map_add(header, "deep");
        for (int level = 1; level < depth; level++) {
            write_header(&out, VECENV_LIST, 1);
        }
        write_none(&out);
        cr_assert_str_eq(refusal_of(buffer_bytes(&out), 1, 999), depth <= 64 ? "" : "malformed",
                         "at %d", depth);
        vecenv_buffer_free(&out);
    }
}

static validity validate_set_attr(const char *name, vecenv_type type)
{
    static const char *const allowed = "reward";
    const allow_list names = {.sets = {.data = (uint8_t *)&allowed, .size = sizeof(const char *)}};
    static const space none;
    const rules own = {.env_count = 1, .action = &none, .allow_list = &names};
    vecenv_buffer encoded = {0};
    container map = map_begin(&encoded);
    map_string(map, "name", name);
    vecenv_write(list_add(list_begin(map_add(map, "arguments"))),
                 &(vecenv_value){.type = type, .data = "cos\nsystem\n.", .size = 12});
    fields item;
    vecenv_bytes in = buffer_bytes(&encoded);
    cr_assert(fields_take(&in, &item));
    vecenv_buffer out = {0};
    validity verdict =
        validate_command(&own, COMMAND_SET_ATTR, &item, &(message){0}, &out, &(text){0});
    vecenv_buffer_free(&out);
    vecenv_buffer_free(&encoded);
    return verdict;
}

Test(wire, a_command_needs_an_allowed_name_and_no_pickle)
{
    cr_assert_eq(validate_set_attr("reward", VECENV_BINARY), VALID);
    cr_assert_eq(validate_set_attr("rewards", VECENV_BINARY), INVALID_FORBIDDEN);
    cr_assert_eq(validate_set_attr("reward", VECENV_OPAQUE), INVALID_MALFORMED);
}

static bool opens(seal with, seal_purpose purpose, vecenv_value sealed)
{
    vecenv_buffer out = {0};
    bool is_open = seal_open(&with, purpose, (vecenv_bytes){sealed.data, sealed.size}, &out);
    cr_assert(!is_open || (out.size == 5 && memcmp(out.data, "state", 5) == 0));
    vecenv_buffer_free(&out);
    return is_open;
}

Test(wire, a_seal_opens_only_unchanged_and_for_its_key_env_and_purpose)
{
    cr_assert(libzmq_load(SYSTEM_LIBZMQ, &(text){0}));
    const key_bytes secret = {{1}};
    seal own = seal_for(&secret, "a");
    vecenv_buffer out = {0};
    seal_write(&own, SEAL_CHECKPOINT, (vecenv_bytes){(const uint8_t *)"state", 5}, &out);
    vecenv_bytes in = buffer_bytes(&out);
    vecenv_value sealed;
    cr_assert(vecenv_read(&in, &sealed) && !memmem(out.data, out.size, "state", 5));
    cr_assert(opens(own, SEAL_CHECKPOINT, sealed));
    cr_assert(!opens(own, SEAL_DRAWS, sealed));
    cr_assert(!opens(seal_for(&secret, "b"), SEAL_CHECKPOINT, sealed));
    cr_assert(!opens(seal_for(&(key_bytes){{2}}, "a"), SEAL_CHECKPOINT, sealed));
    for (uint8_t *byte = (uint8_t *)sealed.data; byte < out.data + out.size; byte++) {
        *byte ^= 1;
        cr_assert(!opens(own, SEAL_CHECKPOINT, sealed));
        *byte ^= 1;
    }
    vecenv_buffer_free(&out);
}
