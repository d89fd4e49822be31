/* Delivery, against the double of CUDA in tests/gpu. */
#include "runtime/learner/embed.h"
#include <dlfcn.h>

#include "tests/c/support.h"
#include "tests/c/support/saboteur.h"
#include "tests/gpu/double.h"

static void *cuda;
#define DOUBLE(name) ((__typeof__(name) *)dlsym(cuda, #name))

static void load_double(void)
{
    cuda = dlopen(built("double/libcudart.so.12"), RTLD_NOW);
    cr_assert(cuda, "%s", dlerror());
}

TestSuite(device, .timeout = TIME_LIMIT, .init = load_double);

enum { ENVS = 4, OBS_SIZE = 4, KEPT = 3 };
static const int64_t zeros[ENVS];
static const vecenv_device_config on_gpu_1 = {.size = sizeof on_gpu_1, .index = 1, .buffers = KEPT};

typedef struct kept_batch {
    vecenv_batch *batch;
    float expected[ENVS * OBS_SIZE];
    size_t size;
} kept_batch;

static vecenv_status keep(vecenv_pool *pool, kept_batch *kept)
{
    const vecenv_result *result = vecenv_get_result(pool);
    kept->size = result->count * OBS_SIZE * sizeof(float);
    memcpy(kept->expected, result->observations[0], kept->size);
    return vecenv_deliver(pool, &kept->batch);
}

static vecenv_status check_and_release(kept_batch *kept)
{
    float seen[ENVS * OBS_SIZE];
    vecenv_status status = VECENV_OK;
    if (kept->batch) {
        status = vecenv_batch_use(kept->batch, NULL);
        const void *column = vecenv_batch_column(kept->batch, 0);
        status = status ? status : vecenv_gpu_download(1, seen, column, kept->size);
        cr_assert(status || memcmp(seen, kept->expected, kept->size) == 0);
    }
    vecenv_batch_release(kept->batch);
    kept->batch = NULL;
    return status;
}

/* Each batch is read only after later steps, and some only after the pool has closed. */
static vecenv_status live(vecenv_pool *pool)
{
    kept_batch kept[KEPT] = {0};
    vecenv_status status = vecenv_use_device(pool, &on_gpu_1);
    status = status ? status : vecenv_reset(pool, 0);
    for (int step = 0; step < 7 && status == VECENV_OK; step++) {
        status = check_and_release(&kept[step % KEPT]);
        status = status ? status : keep(pool, &kept[step % KEPT]);
        if (step < 4) {
            status = status ? status : vecenv_step(pool, zeros);
        } else {
            status = status ? status : vecenv_send(pool, zeros, (uint32_t[]){3, 0}, 2);
            status = status ? status : vecenv_recv(pool, VECENV_FOREVER);
        }
    }
    cr_assert(status == VECENV_OK || *vecenv_device_error() || *vecenv_error_message(pool));
    vecenv_close(pool);
    for (int i = 0; i < KEPT; i++) {
        vecenv_status last = check_and_release(&kept[i]);
        status = status ? status : last;
    }
    return status;
}

static void expect_nothing_left(void)
{
    /* Opening a feed frees the batches that outlived theirs. */
    vecenv_device_pool *device_pool;
    cr_assert_eq(vecenv_device_pool_open(1, NULL, 0, 1, 1, &device_pool), VECENV_OK);
    vecenv_device_pool_close(device_pool);
    cr_assert_str_eq(DOUBLE(double_violation)(), "");
    cr_assert_eq(DOUBLE(double_live_objects)(), 0);
    cr_assert_eq(DOUBLE(double_contexts)(), 1 << 1);
    cr_assert_eq(DOUBLE(cudaGetLastError)(), 0);
}

Test(device, any_cuda_call_may_fail)
{
    int failures = 0;
    for (int point = 1;; point++) {
        vecenv_pool *pool = open_pool(synthetic(ENVS, 2, "episode_length=3"));
        DOUBLE(double_fail)(NULL, point, 999);
        vecenv_status status = live(pool);
        bool was_whole = DOUBLE(double_failure_is_due)();
        DOUBLE(double_fail)(NULL, 0, 0);
        cr_assert(status == VECENV_OK || (status == VECENV_E_DEVICE && !was_whole), "at %d", point);
        failures += status != VECENV_OK;
        expect_nothing_left();
        if (was_whole) {
            break;
        }
    }
    cr_assert_gt(failures, 30);
}

Test(device, any_allocation_may_fail_and_leaves_the_pool_as_it_was)
{
    sabotage *plan = sabotage_share();
    vecenv_pool *pool = open_pool(synthetic(ENVS, 1, ""));
    vecenv_status status = VECENV_E_NO_MEMORY;
    int point = 0;
    while (status == VECENV_E_NO_MEMORY) {
        cr_assert_eq(DOUBLE(double_live_objects)(), 0);
        plan->countdown = ++point;
        plan->kind = SABOTAGE_LEARNER_RESOURCES;
        status = vecenv_use_device(pool, &on_gpu_1);
        plan->kind = SABOTAGE_NONE;
    }
    cr_assert(status == VECENV_OK && point > KEPT + 2);
    vecenv_close(pool);
    expect_nothing_left();
}

Test(device, a_tensor_holds_its_buffer_and_misuse_loses_nothing)
{
    vecenv_pool *pool = open_pool(synthetic(ENVS, 1, ""));
    kept_batch kept[KEPT + 1];
    EXPECT_STATUS(pool, vecenv_deliver(pool, &kept->batch), VECENV_E_INVALID);
    EXPECT_STATUS(pool, vecenv_use_device(pool, &(vecenv_device_config){0}), VECENV_E_INVALID);
    EXPECT_OK(pool, vecenv_use_device(pool, &on_gpu_1));
    EXPECT_STATUS(pool, vecenv_use_device(pool, &on_gpu_1), VECENV_E_INVALID);
    EXPECT_STATUS(pool, vecenv_deliver(pool, &kept->batch), VECENV_E_NO_REQUEST);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    for (int i = 0; i < KEPT; i++) {
        EXPECT_OK(pool, keep(pool, &kept[i]));
        EXPECT_OK(pool, vecenv_step(pool, zeros));
    }
    cr_assert(!vecenv_batch_export(kept->batch, 1) && !vecenv_batch_column(kept->batch, 1));
    dlpack_versioned *managed = (dlpack_versioned *)vecenv_batch_export(kept->batch, 0);
    cr_assert(managed->major == 1 && managed->tensor.device_id == 1 && managed->tensor.ndim == 2);
    EXPECT_OK(pool, check_and_release(&kept[0]));
    EXPECT_STATUS(pool, keep(pool, &kept[KEPT]), VECENV_E_DEVICE);
    EXPECT_TEXT(vecenv_error_message(pool), "all 3 buffers");
    managed->deleter(managed);
    EXPECT_OK(pool, keep(pool, &kept[KEPT]));
    for (int i = 1; i <= KEPT; i++) {
        EXPECT_OK(pool, check_and_release(&kept[i]));
    }
    vecenv_close(pool);
    expect_nothing_left();
}

Test(device, the_double_catches_a_source_that_is_reused_early_and_a_stray_context)
{
    void *device;
    char *host;
    cr_assert_eq(DOUBLE(cudaMalloc)(&device, 1), 0);
    cr_assert_eq(DOUBLE(double_contexts)(), 1);
    cr_assert_eq(DOUBLE(cudaHostAlloc)((void **)&host, 1, 0), 0);
    cr_assert_eq(DOUBLE(cudaMemcpyAsync)(device, host, 1, CUDA_TO_DEVICE, NULL), 0);
    ++*host;
    cr_assert_eq(DOUBLE(cudaDeviceSynchronize)(), 0);
    EXPECT_TEXT(DOUBLE(double_violation)(), "its source changed");
}
