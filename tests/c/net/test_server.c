/* Real servers on loopback, through the handle that a local pool has. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "tests/c/support.h"

TestSuite(server, .timeout = TIME_LIMIT);

enum { EPISODE = 5 };

typedef struct server {
    pid_t pid;
    char endpoint[64];
    bool has_large_frames; /* which it sends with no copy */
} server;

static bool read_endpoint(int log, server *self)
{
    char said[1024] = "";
    const char *ready = pread(log, said, sizeof said - 1, 0) > 0 ? strstr(said, "ready on ") : NULL;
    return ready && sscanf(ready, "ready on %63s", self->endpoint) == 1;
}

/* The second time, on the same port. */
static void start(server *self)
{
    int log = memfd_create("log", MFD_CLOEXEC);
    int key = memfd_create("key", 0);
    dprintf(key, "vecenv-secret-1 %040d\n", 0);
    char seal[32];
    snprintf(seal, sizeof seal, "/proc/self/fd/%d", key);
    const char *program = built("vecenv-server");
    self->pid = fork();
    if (self->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(log, STDERR_FILENO);
        execl(program, program, "--env=native/Synthetic-v0", "--option=episode_length=5",
              self->has_large_frames ? "--option=obs_size=8192" : "--option=obs_size=4",
              "--allow-call=reward", "--allow-set=reward", "--max-envs=8", "--seal", seal, "--bind",
              *self->endpoint ? self->endpoint : "tcp://127.0.0.1:*", NULL);
        _exit(EXIT_FAILURE);
    }
    WAIT_UNTIL(read_endpoint(log, self));
    close(log);
    close(key);
}

static void end(const server *self, int signal_number)
{
    int status;
    kill(self->pid, signal_number);
    cr_assert_eq(waitpid(self->pid, &status, 0), self->pid);
    cr_assert_eq(status, signal_number == SIGTERM ? 0 : signal_number);
}

static vecenv_config remote(const char *servers, uint32_t num_envs, uint32_t num_workers)
{
    setenv("PATH", built(""), 1);
    vecenv_config config = vecenv_default_config();
    config.servers = servers;
    config.num_envs = num_envs;
    config.num_workers = num_workers;
    return config;
}

static model started(vecenv_config config)
{
    model run = model_of(open_pool(config), config.autoreset, EPISODE);
    EXPECT_OK(run.pool, model_reset(&run, 1));
    return run;
}

Test(server, two_servers_make_one_batch_through_kills_in_every_mode)
{
    int descriptors = begin_leak_check();
    server both[2] = {{.has_large_frames = true}, {.has_large_frames = true}};
    start(&both[0]);
    start(&both[1]);
    char endpoints[128];
    snprintf(endpoints, sizeof endpoints, "%s,%s", both[0].endpoint, both[1].endpoint);
    for (int mode = 0; mode < 3; mode++) {
        vecenv_config config = remote(endpoints, 7, 4);
        config.autoreset = (vecenv_autoreset)mode;
        model run = started(config);
        EXPECT_OK(run.pool, set_reward(run.pool, run.reward = 3));
        run_steps(&run, 7);
        kill_worker(run.pool, 6, SIGKILL);
        run_steps(&run, 7);
        cr_assert_eq(last_fault(run.pool)->status, VECENV_E_WORKER_KILLED);
        end(&both[mode % 2], SIGKILL);
        start(&both[mode % 2]);
        run_steps(&run, 7);
        cr_assert_eq(last_fault(run.pool)->status, VECENV_E_SERVER_LOST);
        cr_assert(vecenv_fault_count(run.pool) == 3 && run.truncations == 0 && run.finished > 7);
        EXPECT_OK(run.pool, get_attribute(run.pool, "reward"));
        cr_assert_eq(value_of(run.pool, 6), 3);
        vecenv_close(run.pool);
    }
    end(&both[0], SIGTERM);
    end(&both[1], SIGTERM);
    end_leak_check(descriptors);
}

Test(server, first_ready_goes_on_through_a_restart)
{
    server only = {.has_large_frames = true};
    start(&only);
    vecenv_config config = remote(only.endpoint, 4, 4);
    config.batch_size = 2;
    model run = model_of(open_pool(config), config.autoreset, EPISODE);
    EXPECT_OK(run.pool, model_async_reset(&run, 1));
    while (run.finished < 12) {
        EXPECT_OK(run.pool, model_recv_and_send(&run));
    }
    end(&only, SIGTERM);
    start(&only);
    for (int turns = run.envs[3].turns; run.envs[3].turns < turns + 20;) {
        EXPECT_OK(run.pool, model_recv_and_send(&run));
    }
    cr_assert(vecenv_fault_count(run.pool) == 4 && run.truncations == 0);
    vecenv_close(run.pool);
    end(&only, SIGTERM);
}

Test(server, a_refusal_has_its_reason_and_other_clients_go_on)
{
    server only = {0};
    start(&only);
    model run = started(remote(only.endpoint, 6, 1));
    vecenv_pool *other;
    vecenv_config config = remote(only.endpoint, 3, 1);
    EXPECT_STATUS(other, vecenv_open(&config, &other), VECENV_E_REFUSED);
    EXPECT_TEXT(vecenv_error_message(other), "--max-envs 8");
    vecenv_close(other);
    EXPECT_STATUS(run.pool, get_attribute(run.pool, "steps"), VECENV_E_ENV);
    EXPECT_TEXT(vecenv_error_message(run.pool), "--allow-call");
    run_steps(&run, 7);
    vecenv_close(run.pool);
    end(&only, SIGTERM);
}

Test(server, a_dead_server_is_an_error_and_no_hang)
{
    server only = {0};
    start(&only);
    vecenv_config config = remote(only.endpoint, 2, 1);
    config.server_timeout = 2;
    config.reconnect_timeout = 0.1;
    model run = started(config);
    end(&only, SIGKILL);
    EXPECT_STATUS(run.pool, model_step(&run), VECENV_E_SERVER_LOST);
    EXPECT_TEXT(vecenv_error_message(run.pool), "reconnect_timeout");
    vecenv_close(run.pool);
}
