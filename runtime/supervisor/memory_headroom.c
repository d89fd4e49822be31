/* Watches the memory that the container or the machine has left: warns when it will run out, and
 * has workers retire (save their envs and be replaced) if it is they who are using it up. One that
 * cannot retire in time is killed, where the kernel would do worse. */
#include "ipc/clock.h"
#include "runtime/supervisor/supervisor.h"

#define MIB ((double)(1 << 20))
#define GIB ((double)(1 << 30))

/* Growth is looked for over seconds, minutes and hours: these are the seconds between samples. Each
 * trend warns if memory would run out within horizon_spacings times its spacing. */
static const double trend_spacings[TREND_COUNT] = {0.3, 5, 100};
static const double horizon_spacings = 100;
static const double fastest_growth = 2 * GIB; /* bytes a second; it sets how often to look */
static const double least_leak = 8 * MIB;

/* Every worker grows a little as it warms up, and a new one would not win that back. */
static double notable_leak(const memory_facts *room)
{
    return later(least_leak, reserve_of(room) / 2);
}

/* Adds a sample if one is due. Returns the slowest rate among the trend's intervals, so that one
 * large allocation does not count as growth. */
static double sustained_growth(trend *self, double spacing, double now, double left)
{
    if (self->count == 0 || now - self->times[self->count - 1] >= spacing) {
        if (self->count == TREND_POINTS) {
            memmove(self->times, self->times + 1, --self->count * sizeof(double));
            memmove(self->lefts, self->lefts + 1, self->count * sizeof(double));
        }
        self->times[self->count] = now;
        self->lefts[self->count++] = left;
    }
    double growth = self->count == TREND_POINTS ? NEVER * NEVER : 0;
    for (size_t i = 1; i < self->count; i++) {
        growth = sooner(growth, (self->lefts[i - 1] - self->lefts[i]) /
                                    (self->times[i] - self->times[i - 1]));
    }
    return growth;
}

static double growth_of(const worker_entry *worker)
{
    const memory_use *own = &worker->memory;
    bool counts = worker->state == WORKER_RUNNING && own->settled_at > 0;
    return counts ? later((double)own->anonymous - (double)own->marks[0], 0) : 0;
}

/* A mark is a baseline for growth. A new one is set each time that another reserve's worth is used
 * up, and growth is counted from the last but one, so only recent growth is blamed on a worker. */
static void move_marks(supervisor *self, bool is_afresh)
{
    headroom *watch = &self->headroom;
    watch->marks[0] = is_afresh ? watch->room.left : watch->marks[1];
    watch->marks[1] = watch->room.left;
    watch->mark_times[0] = watch->mark_times[1];
    watch->mark_times[1] = clock_now();
    watch->marks_passed = is_afresh ? 0 : watch->marks_passed + 1;
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        memory_use *own = &self->workers[i].memory;
        own->marks[0] = is_afresh ? own->anonymous : own->marks[1];
        own->marks[1] = own->anonymous;
    }
    watch->has_marks = true;
}

/* The worker that has grown most, if the workers account for a quarter of the recent growth. */
static const worker_entry *find_top_grower(const supervisor *self)
{
    const worker_entry *most = &self->workers[0];
    double sum = 0;
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        sum += growth_of(&self->workers[i]);
        most = growth_of(&self->workers[i]) > growth_of(most) ? &self->workers[i] : most;
    }
    double used = (double)self->headroom.marks[0] - (double)self->headroom.room.left;
    return used > 0 && sum >= used / 4 ? most : NULL;
}

static bool is_leaking(const worker_entry *worker, const worker_entry *top_grower)
{
    return top_grower && growth_of(worker) > 0 && growth_of(worker) >= growth_of(top_grower) / 2;
}

static void set_ceilings(supervisor *self, const worker_entry *top_grower)
{
    const memory_facts *room = &self->headroom.room;
    double growth = 0;
    double leaked = 0;
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        const worker_entry *worker = &self->workers[i];
        growth += growth_of(worker);
        if (is_leaking(worker, top_grower)) {
            leaked += (double)worker->memory.anonymous - (double)worker->memory.settled_anonymous;
        }
    }
    top_grower = leaked >= notable_leak(room) ? top_grower : NULL;
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        worker_entry *worker = &self->workers[i];
        memory_use *own = &worker->memory;
        double spare = (double)room->left - reserve_of(room);
        own->headroom_ceiling = is_leaking(worker, top_grower)
                                    ? memory_use_ceiling(own, spare * growth_of(worker) / growth)
                                    : 0;
        if (worker->state == WORKER_RUNNING) {
            memory_use_publish_ceiling(self, worker);
        }
    }
}

static void warn(supervisor *self, double growth, const worker_entry *top_grower)
{
    notice news = {.kind = NOTICE_MEMORY_LOW,
                   .env = top_grower ? (int32_t)(top_grower - self->workers) : NO_ENV,
                   .memory = self->headroom.room};
    news.memory.growth = growth;
    tell_learner(self, &news, (vecenv_bytes){0});
    self->headroom.has_warned = true;
}

/* The rate at which memory will run out within a horizon, or 0. */
static double alarming_growth(headroom *watch, double now)
{
    double left = (double)watch->room.left;
    double alarming = 0;
    for (size_t i = 0; i < TREND_COUNT; i++) {
        double growth = sustained_growth(&watch->trends[i], trend_spacings[i], now, left);
        if (growth > 0 && left <= growth * trend_spacings[i] * horizon_spacings) {
            alarming = later(alarming, growth);
        }
    }
    return alarming;
}

/* Growth that pauses, as on a busy machine or between a learner's rollouts, shows no trend. It is
 * alarming all the same once it has passed two marks and is near the reserve. */
static double fitful_growth(const headroom *watch, double now)
{
    double used = (double)watch->marks[0] - (double)watch->room.left;
    bool is_near = (double)watch->room.left < 2.5 * reserve_of(&watch->room);
    return watch->marks_passed >= 2 && is_near ? used / (now - watch->mark_times[0]) : 0;
}

static double leaked_by(const worker_entry *worker)
{
    const memory_use *own = &worker->memory;
    bool counts = worker->state == WORKER_RUNNING && own->usual_anonymous > 0;
    return counts ? (double)own->anonymous - (double)own->usual_anonymous : 0;
}

/* When memory runs out, the kernel may kill the learner, or all of the job, or only throttle it. */
static void forestall_kernel(supervisor *self)
{
    const memory_facts *room = &self->headroom.room;
    worker_entry *most = &self->workers[0];
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        worker_entry *worker = &self->workers[i];
        if (worker_has_process(worker) && worker->state != WORKER_RUNNING) {
            return; /* its memory is about to be freed */
        }
        most = leaked_by(worker) > leaked_by(most) ? worker : most;
    }
    if (leaked_by(most) < notable_leak(room) || proc_is_emulated() ||
        (room->is_container && memory_can_swap(&self->scope)) || oom_would_take(self, most, room)) {
        return;
    }
    memory_facts facts = *room;
    facts.held = memory_use_measure(self, most);
    facts.growth = most->death.memory.growth;
    most->death.memory = facts;
    end_worker(self, most, CAUSE_MEMORY_LIMIT, 0);
}

static void check_headroom(supervisor *self, double now)
{
    headroom *watch = &self->headroom;
    watch->room = memory_headroom(&self->scope);
    double growth = alarming_growth(watch, now);
    /* Sampling the workers costs more, so it is done only once half of the memory is gone. */
    bool is_tight = watch->room.left < watch->room.total / 2;
    if (!is_tight) {
        if (watch->has_marks) {
            set_ceilings(self, NULL);
        }
        watch->has_marks = false;
        return;
    }
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        if (self->workers[i].state == WORKER_RUNNING) {
            memory_use_sample(self, &self->workers[i]);
        }
    }
    bool is_afresh = !watch->has_marks;
    if (is_afresh ||
        (double)watch->room.left + reserve_of(&watch->room) < (double)watch->marks[1]) {
        move_marks(self, is_afresh);
    }
    const worker_entry *top_grower = find_top_grower(self);
    set_ceilings(self, top_grower);
    growth = growth > 0 ? growth : fitful_growth(watch, now);
    if (growth > 0 && !watch->has_warned && watch->marks[0] > watch->room.left) {
        warn(self, growth, top_grower);
    }
    if ((double)watch->room.left < reserve_of(&watch->room) / 4) {
        forestall_kernel(self);
    }
}

double headroom_check_period(const memory_facts *room, double shortest, double longest)
{
    return sooner(later((double)room->left / fastest_growth, shortest), longest);
}

double headroom_watch(supervisor *self)
{
    headroom *watch = &self->headroom;
    double began = clock_now();
    if (!self->settings.memory_check || !self->replacing || self->closing) {
        return NEVER;
    }
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        worker_entry *worker = &self->workers[i];
        if (worker->state == WORKER_RUNNING && worker->memory.settled_at == 0 &&
            atomic_load_explicit(&status_of(self, worker)->steps, memory_order_relaxed) > 0) {
            memory_use_sample(self, worker);
        }
    }
    if (began >= watch->next_look) {
        double left_before = (double)watch->room.left;
        check_headroom(self, began);
        double looking = usual_duration(&watch->look_duration, clock_now() - began);
        /* Looks are slow on a busy machine, but must not then be so rare that memory runs out
         * between them. A pause in the growth only halves the rate that is assumed. */
        double left = (double)watch->room.left;
        watch->rate = later((left_before - left) / (began - watch->last_look), watch->rate / 2);
        double rest = sooner(looking * 50, later(left / later(watch->rate, 1) / 8, looking * 3));
        watch->last_look = began;
        watch->next_look = began + headroom_check_period(&watch->room, later(rest, 0.05), 2);
    }
    return watch->next_look - clock_now();
}
