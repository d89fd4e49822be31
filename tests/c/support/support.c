#include "tests/c/support.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "runtime/learner/pool.h"
#include "runtime/os/proc.h"

const char *built(const char *name)
{
    static char path[PATH_MAX];
    ssize_t size = readlink("/proc/self/exe", path, sizeof path - 1);
    cr_assert(size > 0);
    path[size] = '\0';
    char *file = strrchr(path, '/') + 1;
    snprintf(file, sizeof path - (size_t)(file - path), "%s", name);
    return path;
}

static vecenv_bytes encode_options(const char *options)
{
    static uint8_t storage[1024];
    vecenv_buffer out = {.data = storage, .capacity = sizeof storage};
    size_t count = 0;
    for (const char *at = options; *at; at++) {
        count += *at == '=';
    }
    write_header(&out, VECENV_MAP, count);
    char words[512];
    snprintf(words, sizeof words, "%s", options);
    for (char *rest = words; count-- > 0;) {
        write_string(&out, strsep(&rest, "="));
        const char *word = strsep(&rest, " ");
        char *end;
        double number = strtod(word, &end);
        if (*end) {
            write_string(&out, word);
        } else {
            vecenv_write(&out, &(vecenv_value){.type = VECENV_REAL, .real = number});
        }
    }
    return buffer_bytes(&out);
}

vecenv_config synthetic(uint32_t num_envs, uint32_t num_workers, const char *options)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    vecenv_config config = vecenv_default_config();
    static char program[PATH_MAX];
    snprintf(program, sizeof program, "%s", built("vecenv-worker"));
    config.worker_program = program;
    config.env = "native/Synthetic-v0";
    config.num_envs = num_envs;
    config.num_workers = num_workers;
    config.options = encode_options(options);
    return config;
}

vecenv_pool *open_pool(vecenv_config config)
{
    vecenv_pool *pool;
    EXPECT_OK(pool, vecenv_open(&config, &pool));
    return pool;
}

vecenv_config worldly(const char *format, ...)
{
    char options[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(options, sizeof options, format, arguments);
    va_end(arguments);
    vecenv_config config = synthetic(2, 1, options);
    static char plugin[PATH_MAX];
    snprintf(plugin, sizeof plugin, "%s", built("worldly.so"));
    config.env = plugin;
    return config;
}

/* Not under TMPDIR, which may be too long for a socket's address. */
static char scratch[] = "/tmp/vecenv-test-XXXXXX";
static bool has_scratch;

const char *scratch_file(const char *name)
{
    static char path[PATH_MAX];
    has_scratch = has_scratch || mkdtemp(scratch);
    cr_assert(has_scratch);
    snprintf(path, sizeof path, "%s/%s", scratch, name);
    return path;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place)
{
    (void)file;
    (void)kind;
    (void)place;
    return remove(path);
}

void remove_scratch(void)
{
    if (has_scratch) {
        nftw(scratch, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
    }
}

int count_rows(const char *path)
{
    FILE *log = fopen(path, "r");
    cr_assert(log, "%s is missing", path);
    int count = 0;
    for (char row[512], wanted[512]; count >= 0 && fgets(row, sizeof row, log);) {
        snprintf(wanted, sizeof wanted, "%300d\n", count + 1);
        count = strcmp(row, wanted) == 0 ? count + 1 : -1;
    }
    fclose(log);
    return count;
}

pid_t pid_of(vecenv_pool *pool, uint32_t env)
{
    int32_t pids[MAX_ENVS];
    cr_assert(vecenv_num_envs(pool) <= MAX_ENVS);
    vecenv_worker_pids(pool, pids);
    cr_assert(pids[env] > 0);
    return pids[env];
}

bool is_gone(pid_t pid)
{
    char state = process_state(pid);
    return state == 0 || state == 'Z';
}

void kill_worker(vecenv_pool *pool, uint32_t env, int signal_number)
{
    pid_t pid = pid_of(pool, env);
    uint64_t before = vecenv_fault_count(pool);
    kill(pid, signal_number);
    WAIT_UNTIL(vecenv_fault_count(pool) > before);
}

const vecenv_fault *last_fault(vecenv_pool *pool)
{
    const vecenv_fault *fault = vecenv_get_fault(pool, vecenv_fault_count(pool));
    cr_assert(fault, "there was no fault");
    return fault;
}

const vecenv_fault *kill_and_settle(vecenv_pool *pool)
{
    kill_worker(pool, 0, SIGKILL);
    WAIT_UNTIL(last_fault(pool)->recovery != VECENV_RECOVERY_PENDING);
    return last_fault(pool);
}

/* One of the supervisor's children other than the worker, whose name begins so; or 0. */
static pid_t other_process(vecenv_pool *pool, const char *start)
{
    pid_t worker = pid_of(pool, 0);
    pid_t found = 0;
    vecenv_buffer all = {0};
    list_descendants(supervisor_pid(pool->supervisor), &all);
    for (size_t i = 0; i < pid_count(&all); i++) {
        char name[32];
        if (pid_at(&all, i) != worker &&
            read_text(name, sizeof name, "/proc/%d/comm", (int)pid_at(&all, i)) &&
            strncmp(name, start, strlen(start)) == 0) {
            found = pid_at(&all, i);
        }
    }
    vecenv_buffer_free(&all);
    return found;
}

pid_t standby_of(vecenv_pool *pool)
{
    return other_process(pool, "vecenv-standby");
}

void kill_standbys(vecenv_pool *pool)
{
    pid_t worker = pid_of(pool, 0);
    kill(worker, SIGSTOP);
    WAIT_UNTIL(process_state(worker) == 'T');
    /* A new one still has its worker's name. */
    for (pid_t pid; (pid = other_process(pool, "")) > 0;) {
        kill(pid, SIGKILL);
        WAIT_UNTIL(process_state(pid) == 0);
    }
}

vecenv_status submit_and_wait(vecenv_pool *pool, vecenv_request request)
{
    request.size = sizeof request;
    vecenv_status status = vecenv_submit(pool, &request);
    return status == VECENV_OK ? vecenv_wait(pool, VECENV_FOREVER) : status;
}

static const int64_t actions[MAX_ENVS] = {0, 1, 0, 1, 0, 1, 0, 1};

vecenv_status submit_step(vecenv_pool *pool)
{
    vecenv_value column = {.type = VECENV_ARRAY,
                           .dtype = VECENV_INT64,
                           .ndim = 1,
                           .shape = {vecenv_num_envs(pool)},
                           .data = actions};
    return vecenv_submit(pool, &(vecenv_request){.size = sizeof(vecenv_request),
                                                 .op = VECENV_OP_STEP,
                                                 .actions = &column,
                                                 .action_count = 1});
}

vecenv_status get_attribute(vecenv_pool *pool, const char *name)
{
    return submit_and_wait(pool, (vecenv_request){.op = VECENV_OP_CALL, .name = name});
}

vecenv_status set_reward(vecenv_pool *pool, double reward)
{
    uint8_t storage[16];
    vecenv_buffer out = {.data = storage, .capacity = sizeof storage};
    vecenv_write(&out, &(vecenv_value){.type = VECENV_REAL, .real = reward});
    vecenv_bytes value = buffer_bytes(&out);
    return submit_and_wait(pool, (vecenv_request){.op = VECENV_OP_SET_ATTR,
                                                  .name = "reward",
                                                  .arguments = &value,
                                                  .argument_count = 1});
}

double value_of(const vecenv_pool *pool, uint32_t env)
{
    vecenv_bytes encoded = vecenv_get_result(pool)->values[env];
    vecenv_value value;
    cr_assert(read_typed(&encoded, VECENV_REAL, &value));
    return value.real;
}

static float whole_row(const vecenv_pool *pool, const void *row)
{
    size_t size = vecenv_observation_leaf(pool, 0)->row_size;
    float first;
    memcpy(&first, row, sizeof first);
    cr_assert(memcmp(row, (const char *)row + sizeof first, size - sizeof first) == 0,
              "an observation is torn");
    return first;
}

float observation_of(const vecenv_pool *pool, uint32_t env)
{
    const char *column = vecenv_get_result(pool)->observations[0];
    return whole_row(pool, column + env * vecenv_observation_leaf(pool, 0)->row_size);
}

model model_of(vecenv_pool *pool, vecenv_autoreset autoreset, int64_t episode_length)
{
    return (model){
        .pool = pool, .autoreset = autoreset, .episode_length = episode_length, .reward = 1};
}

model start_model(vecenv_config config, int64_t episode_length)
{
    model run = model_of(open_pool(config), config.autoreset, episode_length);
    EXPECT_OK(run.pool, model_reset(&run, 1));
    return run;
}

static void require(bool condition, uint32_t env, const char *what)
{
    /* Criterion's own assertions are too slow for the sweeps. */
    if (!condition) {
        cr_assert_fail("env %u: %s", env, what);
    }
}

static void expect_info_step(const vecenv_bytes *infos, uint32_t env, int64_t step)
{
    vecenv_value value;
    require(infos && find_typed(infos[env], "step", VECENV_INTEGER, &value) &&
                value.integer == step,
            env, "wrong step in the info");
}

static void begin_episode(model *self, uint32_t row, uint32_t env)
{
    expect_info_step(vecenv_get_result(self->pool)->infos, row, 0);
    self->envs[env].observation = observation_of(self->pool, row);
    self->envs[env].step = 0;
    self->envs[env].is_done = self->envs[env].is_lost = self->envs[env].is_resetting = false;
}

vecenv_status model_reset(model *self, int64_t seed)
{
    vecenv_status status = vecenv_reset(self->pool, seed);
    for (uint32_t env = 0; status == VECENV_OK && env < vecenv_num_envs(self->pool); env++) {
        begin_episode(self, env, env);
    }
    return status;
}

static float final_observation(const model *self, uint32_t row)
{
    const vecenv_bytes *finals = vecenv_get_result(self->pool)->final_observations;
    vecenv_bytes encoded = finals ? finals[row] : (vecenv_bytes){0};
    vecenv_value value = {0};
    cr_assert(read_typed(&encoded, VECENV_ARRAY, &value), "row %u has no final observation", row);
    return whole_row(self->pool, value.data);
}

static void check_transition(model *self, uint32_t row, uint32_t env)
{
    const vecenv_result *result = vecenv_get_result(self->pool);
    __typeof__(self->envs[0]) *own = &self->envs[env];
    bool is_done = result->terminated[row] || result->truncated[row];
    bool is_reopened = is_done && self->autoreset == VECENV_AUTORESET_SAME_STEP;
    if (own->is_resetting || (own->is_done && self->autoreset == VECENV_AUTORESET_NEXT_STEP)) {
        require(!is_done && result->rewards[row] == 0, env, "an autoreset has a reward or a flag");
        begin_episode(self, row, env);
        return;
    }
    float seen = is_reopened ? final_observation(self, row) : observation_of(self->pool, row);
    if (result->truncated[row]) {
        require(own->is_lost || (result->fault_ids && result->fault_ids[row]), env,
                "truncated with no fault");
        require(seen == own->observation && result->rewards[row] == 0 && !result->terminated[row],
                env, "a truncation does not repeat the last good observation");
        self->truncations += !own->is_lost;
        own->is_lost = true;
    } else {
        own->step++;
        require(!own->is_lost && seen == ++own->observation, env, "wrong observation");
        require(result->rewards[row] == self->reward + (double)actions[env], env, "wrong reward");
        require(is_done == (own->step >= self->episode_length), env, "wrong flag");
        expect_info_step(is_reopened ? result->final_infos : result->infos, row, own->step);
        self->finished += is_done;
    }
    own->is_done = is_done;
    if (is_reopened) {
        begin_episode(self, row, env);
    }
}

vecenv_status model_step(model *self)
{
    vecenv_status status = vecenv_step(self->pool, actions);
    for (uint32_t env = 0; status == VECENV_OK && env < vecenv_num_envs(self->pool); env++) {
        check_transition(self, env, env);
    }
    return status;
}

vecenv_status model_async_reset(model *self, int64_t seed)
{
    for (uint32_t env = 0; env < vecenv_num_envs(self->pool); env++) {
        self->envs[env].is_resetting = true;
    }
    return vecenv_async_reset(self->pool, seed);
}

vecenv_status model_recv_and_send(model *self)
{
    const vecenv_result *result = vecenv_get_result(self->pool);
    int64_t chosen[MAX_ENVS];
    vecenv_status status = vecenv_recv(self->pool, VECENV_FOREVER);
    for (uint32_t row = 0; status == VECENV_OK && row < result->count; row++) {
        uint32_t env = result->env_ids[row];
        check_transition(self, row, env);
        self->envs[env].turns++;
        chosen[row] = actions[env];
    }
    return status ? status : vecenv_send(self->pool, chosen, result->env_ids, result->count);
}

void run_steps(model *run, int count)
{
    for (int step = 0; step < count; step++) {
        EXPECT_OK(run->pool, model_step(run));
    }
}

static int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (folder && readdir(folder)) {
        count++;
    }
    cr_assert(folder && closedir(folder) == 0);
    return count;
}

int begin_leak_check(void)
{
    /* So that an orphan comes to us, and is seen. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    return count_descriptors();
}

static bool has_no_children(void)
{
    return waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD;
}

void end_leak_check(int descriptors)
{
    WAIT_UNTIL(has_no_children());
    cr_assert_eq(count_descriptors(), descriptors, "a descriptor leaked");
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[PATH_MAX];
    while (fgets(line, sizeof line, maps)) {
        require(!strstr(line, "memfd:vecenv") && !strstr(line, "/dev/shm/vecenv"), 0,
                "a segment is still mapped");
    }
    fclose(maps);
}
