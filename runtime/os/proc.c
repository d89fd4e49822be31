#include "runtime/os/proc.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { STAT_SIZE = 512, MAX_DESCENDANTS = 4096 };

/* The fields of /proc/PID/stat, counted as in proc(5). */
enum { STATE = 3, PARENT = 4, USER_TICKS = 14, REAPED_USER_TICKS = 16 };

bool read_text(char *content, size_t size, const char *format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    size_t filled = 0;
    for (ssize_t got; file >= 0 && (got = read(file, content + filled, size - 1 - filled)) > 0;) {
        filled += (size_t)got;
    }
    if (file >= 0) {
        close(file);
    }
    content[filled] = '\0';
    return filled > 0;
}

static bool is_emulated;
static bool lists_children;

static void examine_proc(void)
{
    /* The last five figures include the size of the stack, so on Linux they are never all 0. */
    char content[128];
    read_text(content, sizeof content, "/proc/self/statm");
    is_emulated = strstr(content, " 0 0 0 0 0\n") != NULL;
    lists_children = access("/proc/thread-self/children", R_OK) == 0;
}

bool proc_is_emulated(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, examine_proc);
    return is_emulated;
}

/* gVisor lists each thread of a child in them, and some kernels are built without them. */
static bool has_children_files(void)
{
    return !proc_is_emulated() && lists_children;
}

static _Atomic pid_t *remembered_pid;

/* The kernel zeroes this page in a child, however that was made. */
static void make_pid_page(void)
{
    size_t size = sizeof *remembered_pid;
    void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page != MAP_FAILED && madvise(page, size, MADV_WIPEONFORK) == 0) {
        remembered_pid = page;
    }
}

pid_t own_pid(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_pid_page);
    if (remembered_pid && *remembered_pid == 0) {
        *remembered_pid = getpid();
    }
    return remembered_pid ? *remembered_pid : getpid();
}

/* "pid (name) state parent ...", where the name may hold anything. */
static const char *stat_field(const char *content, int field)
{
    const char *at = strrchr(content, ')');
    for (int passed = STATE - 1; at && passed < field; passed++) {
        at = strchr(at + 1, ' ');
    }
    return at ? at + 1 : "";
}

char process_state(pid_t pid)
{
    char content[STAT_SIZE];
    read_text(content, sizeof content, "/proc/%d/stat", (int)pid);
    return *stat_field(content, STATE);
}

bool find_number(const char *content, const char *key, uint64_t *number)
{
    size_t size = strlen(key);
    for (const char *at = content; (at = strstr(at, key)); at += size) {
        if ((at == content || at[-1] == '\n') && (at[size] == ' ' || at[size] == '\t')) {
            *number = strtoull(at + size, NULL, 10);
            return true;
        }
    }
    return false;
}

uint64_t number_in(const char *content, const char *key)
{
    uint64_t number = 0;
    find_number(content, key, &number);
    return number;
}

pid_t process_tracer(pid_t pid)
{
    char content[4096];
    read_text(content, sizeof content, "/proc/%d/status", (int)pid);
    return (pid_t)number_in(content, "TracerPid:");
}

bool process_is_debugged(pid_t pid)
{
    pid_t tracer = process_tracer(pid);
    return tracer != 0 && getpgid(tracer) != pid;
}

/* The ticks in system mode follow those in user mode. */
static double ticked_seconds(const char *content, int user_field)
{
    return (strtod(stat_field(content, user_field), NULL) +
            strtod(stat_field(content, user_field + 1), NULL)) /
           (double)sysconf(_SC_CLK_TCK);
}

/* Here and for a thread, ticks are the fallback, since they are too coarse to show a brief run. */
double process_cpu_seconds(pid_t pid)
{
    clockid_t clock;
    struct timespec used;
    if (clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &used) == 0) {
        return (double)used.tv_sec + (double)used.tv_nsec * 1e-9;
    }
    char content[STAT_SIZE];
    read_text(content, sizeof content, "/proc/%d/stat", (int)pid);
    return ticked_seconds(content, USER_TICKS);
}

double thread_cpu_seconds(pid_t pid, pid_t thread)
{
    char content[STAT_SIZE];
    read_text(content, sizeof content, "/proc/%d/task/%d/schedstat", (int)pid, (int)thread);
    double nanoseconds = strtod(content, NULL);
    if (nanoseconds > 0) {
        return nanoseconds * 1e-9;
    }
    read_text(content, sizeof content, "/proc/%d/task/%d/stat", (int)pid, (int)thread);
    return ticked_seconds(content, USER_TICKS);
}

static void add_process_use(resource_use *total, pid_t pid)
{
    char content[STAT_SIZE];
    read_text(content, sizeof content, "/proc/%d/stat", (int)pid);
    total->cpu_seconds += process_cpu_seconds(pid) + ticked_seconds(content, REAPED_USER_TICKS);
    read_text(content, sizeof content, "/proc/%d/io", (int)pid);
    total->io_bytes += (double)(number_in(content, "rchar:") + number_in(content, "wchar:"));
}

void add_family_use(resource_use *total, pid_t pid, vecenv_buffer *scratch)
{
    add_process_use(total, pid);
    list_descendants(pid, scratch);
    for (size_t i = 0; i < pid_count(scratch); i++) {
        add_process_use(total, pid_at(scratch, i));
    }
}

sched_times process_sched_times(pid_t pid)
{
    char content[STAT_SIZE];
    read_text(content, sizeof content, "/proc/%d/schedstat", (int)pid);
    char *rest;
    double running = (double)strtoull(content, &rest, 10);
    return (sched_times){running * 1e-9, (double)strtoull(rest, NULL, 10) * 1e-9};
}

static pthread_mutex_t uncounted_lock = PTHREAD_MUTEX_INITIALIZER;

/* Under that lock. The kernel's count starts over in a fork, so this does too. */
static uint64_t *uncounted_bytes(void)
{
    static pid_t writer;
    static uint64_t bytes;
    bytes = writer == own_pid() ? bytes : 0;
    writer = own_pid();
    return &bytes;
}

ssize_t write_uncounted(int file, const void *data, size_t size)
{
    pthread_mutex_lock(&uncounted_lock);
    ssize_t written = write(file, data, size);
    *uncounted_bytes() += written > 0 ? (uint64_t)written : 0;
    pthread_mutex_unlock(&uncounted_lock);
    return written;
}

uint64_t own_bytes_written(void)
{
    char content[STAT_SIZE];
    pthread_mutex_lock(&uncounted_lock);
    read_text(content, sizeof content, "/proc/self/io");
    uint64_t all = number_in(content, "wchar:");
    uint64_t uncounted = *uncounted_bytes();
    pthread_mutex_unlock(&uncounted_lock);
    return all > uncounted ? all - uncounted : 0;
}

bool process_is_being_killed(pid_t pid)
{
    char content[4096];
    read_text(content, sizeof content, "/proc/%d/status", (int)pid);
    const char *pending = strstr(content, "\nShdPnd:");
    return (pending && strtoull(pending + strlen("\nShdPnd:"), NULL, 16) >> (SIGKILL - 1) & 1) ||
           process_state(pid) == 'Z';
}

static void add_children(pid_t pid, pid_t thread, vecenv_buffer *pids)
{
    char content[4096];
    snprintf(content, sizeof content, "/proc/%d/task/%d/children", (int)pid, (int)thread);
    int file = open(content, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return;
    }
    pid_t child = 0;
    for (ssize_t size; (size = read(file, content, sizeof content)) > 0;) {
        for (ssize_t i = 0; i < size; i++) {
            if (content[i] != ' ') {
                child = 10 * child + (content[i] - '0');
            } else if (child > 0) {
                buffer_append(pids, &child, sizeof child);
                child = 0;
            }
        }
    }
    close(file);
}

static void scan_for_children(pid_t parent, vecenv_buffer *pids)
{
    DIR *all = opendir("/proc");
    if (!all) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(all));) {
        char content[STAT_SIZE];
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && read_text(content, sizeof content, "/proc/%d/stat", (int)pid) &&
            strtol(stat_field(content, PARENT), NULL, 10) == parent) {
            buffer_append(pids, &pid, sizeof pid);
        }
    }
    closedir(all);
}

void list_children(vecenv_buffer *pids)
{
    buffer_clear(pids);
    if (has_children_files()) {
        add_children(getpid(), getpid(), pids);
    } else {
        scan_for_children(getpid(), pids);
    }
}

static void add_children_of_threads(pid_t pid, vecenv_buffer *pids)
{
    if (!has_children_files()) {
        scan_for_children(pid, pids);
        return;
    }
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", (int)pid);
    DIR *threads = opendir(path);
    for (const struct dirent *entry; threads && (entry = readdir(threads));) {
        if (entry->d_name[0] != '.') {
            add_children(pid, (pid_t)strtol(entry->d_name, NULL, 10), pids);
        }
    }
    if (threads) {
        closedir(threads);
    }
}

void list_descendants_if(pid_t pid, bool (*is_wanted)(pid_t parent, pid_t child),
                         vecenv_buffer *pids)
{
    buffer_clear(pids);
    for (size_t next = 0; next < MAX_DESCENDANTS; pid = pid_at(pids, next++)) {
        size_t kept = pid_count(pids);
        add_children_of_threads(pid, pids);
        for (size_t i = kept; i < pid_count(pids); i++) {
            pid_t child = pid_at(pids, i);
            if (!is_wanted || is_wanted(pid, child)) {
                memcpy(pids->data + kept++ * sizeof child, &child, sizeof child);
            }
        }
        pids->size = kept * sizeof(pid_t);
        if (next >= kept) {
            return;
        }
    }
}

void list_descendants(pid_t pid, vecenv_buffer *pids)
{
    list_descendants_if(pid, NULL, pids);
}

int process_descriptor(pid_t pid, const char *part)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/fd", (int)pid);
    DIR *folder = opendir(path);
    int found = -1;
    for (const struct dirent *entry; folder && found < 0 && (entry = readdir(folder));) {
        ssize_t size = readlinkat(dirfd(folder), entry->d_name, path, sizeof path);
        if (size > 0 && memmem(path, (size_t)size, part, strlen(part))) {
            found = (int)strtol(entry->d_name, NULL, 10);
        }
    }
    if (folder) {
        closedir(folder);
    }
    return found;
}

bool process_is_stopped(pid_t pid)
{
    char state = process_state(pid);
    return state == 'T' || state == 't';
}
