/* The learner that uses the C API, with native/Synthetic-v0. learner.py lists its commands. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <vecenv/vecenv.h>

enum { MAX_ENVS = 16, LINE_SIZE = 1024 };

typedef struct learner {
    vecenv_pool *pool;
    uint64_t faults_told;
    int64_t steps;
} learner;

static const char *kind_of(vecenv_status status)
{
    switch (status) {
    case VECENV_E_WORKER_OOM:
        return "oom";
    case VECENV_E_WORKER_KILLED:
        return "killed";
    case VECENV_E_MEMORY_BUDGET:
        return "budget";
    default:
        return "other";
    }
}

static void end_line_with(const char *message)
{
    for (; *message; message++) {
        putchar(*message == '\n' ? ' ' : *message);
    }
    putchar('\n');
}

static void tell_event(void *context, const vecenv_event *event)
{
    (void)context;
    printf("event %s ", event->kind == VECENV_EVENT_MEMORY_LOW ? "low"
                        : event->kind == VECENV_EVENT_RECYCLED ? "recycled"
                                                               : "other");
    end_line_with(event->message);
}

static void tell_faults(learner *self)
{
    while (self->faults_told < vecenv_fault_count(self->pool)) {
        const vecenv_fault *fault = vecenv_get_fault(self->pool, ++self->faults_told);
        const char *recovery = fault->recovery == VECENV_RECOVERY_REPLAYED    ? "replayed"
                               : fault->recovery == VECENV_RECOVERY_TRUNCATED ? "truncated"
                               : fault->recovery == VECENV_RECOVERY_PENDING   ? "pending"
                                                                              : "none";
        printf("fault %s %s %d %d %s ", kind_of(fault->status), recovery, fault->pid, fault->exact,
               *fault->source ? fault->source : "none");
        end_line_with(fault->message);
    }
}

static long next_number(char **words)
{
    const char *word = strsep(words, " ");
    return word ? strtol(word, NULL, 10) : 0;
}

static void write_word(vecenv_buffer *out, const char *word)
{
    char *end;
    vecenv_value value = {.type = VECENV_INTEGER, .integer = strtoll(word, &end, 10)};
    if (*end) {
        value = (vecenv_value){.type = VECENV_STRING, .data = word, .size = strlen(word)};
    }
    vecenv_write(out, &value);
}

static vecenv_buffer encode_options(char *words)
{
    vecenv_value map = {.type = VECENV_MAP};
    for (const char *at = words; at && *at; at++) {
        map.size += *at == '=';
    }
    vecenv_buffer out = {0};
    vecenv_write(&out, &map);
    while (words && *words) {
        write_word(&out, strsep(&words, "= "));
    }
    return out;
}

static vecenv_status open_pool(learner *self, char *words)
{
    vecenv_config config = vecenv_default_config();
    config.env = "native/Synthetic-v0";
    config.num_envs = config.num_workers = (uint32_t)next_number(&words);
    config.memory_check = next_number(&words) != 0;
    config.on_event = tell_event;
    if (config.num_envs > MAX_ENVS) {
        abort();
    }
    vecenv_buffer options = encode_options(words);
    config.options = (vecenv_bytes){options.data, options.size};
    vecenv_status status = vecenv_open(&config, &self->pool);
    vecenv_buffer_free(&options);
    return status == VECENV_OK ? vecenv_reset(self->pool, 0) : status;
}

static vecenv_status step(learner *self, FILE *answer)
{
    int64_t actions[MAX_ENVS];
    self->steps++;
    for (size_t env = 0; env < MAX_ENVS; env++) {
        actions[env] = self->steps % 2;
    }
    vecenv_status status = vecenv_step(self->pool, actions);
    tell_faults(self);
    const vecenv_result *result = vecenv_get_result(self->pool);
    size_t row = vecenv_observation_leaf(self->pool, 0)->row_size / sizeof(float);
    for (uint32_t env = 0; status == VECENV_OK && env < vecenv_num_envs(self->pool); env++) {
        const float *observations = result->observations[0];
        fprintf(answer, " %.0f,%.0f,%d,%d", observations[env * row], result->rewards[env],
                result->terminated[env], result->truncated[env]);
    }
    return status;
}

static void list_pids(learner *self, FILE *answer)
{
    int32_t pids[MAX_ENVS];
    vecenv_worker_pids(self->pool, pids);
    for (uint32_t env = 0; env < vecenv_num_envs(self->pool); env++) {
        fprintf(answer, " %d", pids[env]);
    }
}

static void grow(size_t size)
{
    void *kept = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (kept == MAP_FAILED) {
        abort();
    }
    memset(kept, 1, size);
}

static vecenv_status obey(learner *self, char *words, FILE *answer)
{
    const char *command = strsep(&words, " ");
    if (strcmp(command, "open") == 0) {
        return open_pool(self, words);
    }
    if (strcmp(command, "step") == 0) {
        return step(self, answer);
    }
    if (strcmp(command, "pids") == 0) {
        list_pids(self, answer);
    } else if (strcmp(command, "grow") == 0) {
        grow((size_t)next_number(&words));
    } else if (strcmp(command, "close") == 0) {
        tell_faults(self);
        vecenv_close(self->pool);
        self->pool = NULL;
    } else {
        abort();
    }
    return VECENV_OK;
}

int main(void)
{
    learner self = {0};
    for (char line[LINE_SIZE]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        line[strcspn(line, "\n")] = '\0';
        char text[LINE_SIZE] = "";
        FILE *answer = fmemopen(text, sizeof text, "w");
        if (!answer) {
            abort();
        }
        vecenv_status status = obey(&self, line, answer);
        fclose(answer);
        if (status == VECENV_OK) {
            printf("ok%s\n", text);
        } else {
            printf("error %s ", kind_of(status));
            end_line_with(vecenv_error_message(self.pool));
        }
    }
    vecenv_close(self.pool);
    return 0;
}
