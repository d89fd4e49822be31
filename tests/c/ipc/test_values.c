#include <stdlib.h>

#include "envs/generator.h"
#include "tests/c/support.h"

TestSuite(values, .timeout = TIME_LIMIT);

static const float elements[] = {1, 2, 3, 4, 5, 6};

static vecenv_buffer sample(void)
{
    vecenv_buffer out = {0};
    write_header(&out, VECENV_MAP, 3);
    write_string(&out, "pair");
    write_header(&out, VECENV_TUPLE, 2);
    write_integer(&out, INT64_MIN);
    write_none(&out);
    write_string(&out, "grid");
    vecenv_write(&out, &(vecenv_value){.type = VECENV_ARRAY,
                                       .dtype = VECENV_FLOAT32,
                                       .ndim = 2,
                                       .shape = {2, 3},
                                       .data = elements});
    write_string(&out, "a key that is too long for the short form");
    vecenv_write(&out, &(vecenv_value){.type = VECENV_REAL, .real = 0.1});
    return out;
}

Test(values, what_is_written_is_read)
{
    vecenv_buffer out = sample();
    vecenv_bytes found;
    vecenv_value value;
    cr_assert(is_one_value(buffer_bytes(&out)));
    cr_assert(vecenv_find(buffer_bytes(&out), "pair", &found));
    cr_assert(read_typed(&found, VECENV_TUPLE, &value) && value.size == 2);
    cr_assert(read_typed(&found, VECENV_INTEGER, &value) && value.integer == INT64_MIN);
    cr_assert(read_typed(&found, VECENV_NONE, &value) && found.size == 0);
    cr_assert(find_typed(buffer_bytes(&out), "grid", VECENV_ARRAY, &value));
    cr_assert(value.ndim == 2 && value.shape[1] == 3 && value.size == sizeof elements);
    cr_assert_arr_eq(value.data, elements, sizeof elements);
    cr_assert_not(vecenv_find(buffer_bytes(&out), "gri", &found));
    vecenv_buffer_free(&out);
}

Test(values, the_narrow_forms_of_other_writers_are_read)
{
    const uint8_t bytes[] = {0xd0, 0x80, 0xcd, 1,    0, 0xd2, 0xff, 0xff, 0xff,
                             0xfe, 0xca, 0x3f, 0xc0, 0, 0,    0xd9, 1,    'a'};
    vecenv_bytes in = {bytes, sizeof bytes};
    vecenv_value value;
    cr_assert(read_typed(&in, VECENV_INTEGER, &value) && value.integer == -128);
    cr_assert(read_typed(&in, VECENV_INTEGER, &value) && value.integer == 256);
    cr_assert(read_typed(&in, VECENV_INTEGER, &value) && value.integer == -2);
    cr_assert(read_typed(&in, VECENV_REAL, &value) && value.real == 1.5);
    cr_assert(vecenv_read(&in, &value) && string_equals(&value, "a"));
}

Test(values, every_prefix_is_refused)
{
    vecenv_buffer out = sample();
    for (size_t size = 0; size < out.size; size++) {
        cr_assert_not(is_one_value((vecenv_bytes){out.data, size}), "%zu bytes passed", size);
    }
    vecenv_buffer_free(&out);
}

Test(values, damaged_bytes_are_never_read_past_their_end)
{
    generator random = generator_seeded(1);
    int refused = 0;
    for (int round = 0; round < 50000; round++) {
        vecenv_buffer out = sample();
        uint8_t *exact = memcpy(malloc(out.size), out.data, out.size);
        exact[generator_next(&random) % out.size] = (uint8_t)generator_next(&random);
        vecenv_bytes in = {exact, out.size};
        vecenv_bytes whole = {0};
        refused += !vecenv_take(&in, &whole);
        if (whole.size > out.size || in.size > out.size) {
            cr_assert_fail("round %d went past the end", round);
        }
        free(exact);
        vecenv_buffer_free(&out);
    }
    cr_assert_gt(refused, 1000);
}

Test(values, deep_nesting_needs_no_stack)
{
    vecenv_buffer out = {0};
    for (int i = 0; i < 1000000; i++) {
        write_header(&out, VECENV_LIST, 1);
    }
    write_none(&out);
    cr_assert(is_one_value(buffer_bytes(&out)));
    vecenv_buffer_free(&out);
}

Test(values, an_array_of_4_gib_fails_the_buffer)
{
    vecenv_buffer out = {0};
    vecenv_write(&out, &(vecenv_value){.type = VECENV_ARRAY, .ndim = 2, .shape = {65536, 65536}});
    cr_assert(out.failed);
}
