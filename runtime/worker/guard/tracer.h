/* The guard's tracer process. trace_loop.c follows the threads, system_calls.c decides what becomes
 * of each call, and files.c and sockets.c know which files and peers are the replacement's own. */
#ifndef RUNTIME_WORKER_GUARD_TRACER_H
#define RUNTIME_WORKER_GUARD_TRACER_H

#include <limits.h>

#include "runtime/os/tracee.h"
#include "runtime/protocol/segment_layout.h"
#include "runtime/worker/guard/page.h"

/* The headers of a build may be older than the kernel that runs it. Calls this recent have the same
 * numbers on x86-64 and arm64. */
enum { CALL_IO_URING_ENTER = 426, CALL_FACCESSAT2 = 439, CALL_FCHMODAT2 = 452 };

/* A traced thread, of the worker or of a descendant. */
typedef struct task {
    pid_t id;
    bool is_inside;      /* between a call's entry and its exit */
    bool is_interrupted; /* in order to detach from it */
    system_call call;    /* as it was made */
    bool is_rewritten;
    bool has_result;
    int64_t result;
    bool is_accepting;
    size_t creating; /* 1 more than the index of the own_file that its call makes, or 0 */
} task;

typedef struct tracer {
    guard_page *page;
    pid_t worker;
    const inheritance *inherited;
    shared_channel *channel;
    int stack_file;
    bool is_live; /* see guard_begin */

    bool is_settling; /* the calls that it sees are still the live envs' own */
    bool is_replaying;
    vecenv_buffer tasks;
    vecenv_buffer open_at_start; /* of descriptor */
    vecenv_buffer files;         /* of own_file */
    vecenv_buffer outside;       /* the file_ids of sockets whose peer is not traced */
    vecenv_buffer held_files;    /* the file_ids of those that live envs had open */
    vecenv_buffer replay_tasks;  /* the ids of those that began in the replay */
    name_list stale_reads;       /* the files that the replay read, and that had changed */
    bool has_shadows;
    bool has_own_client; /* a traced process has connected to another */
} tracer;

/* A file that the replacement has made, or has taken over. */
typedef struct own_file {
    char *path; /* as the env knows it; NULL once it is gone */
    char *shadow;
    char *kept; /* the backup of what it held before */
    file_id id;
    bool lasts;       /* a factory made it, or the env may need it by a name that only it knows */
    bool is_scratch;  /* temporary, and nobody else's concern */
    bool is_new_name; /* the predecessor left nothing there, so its own has another name or is gone
                       */
    enum { LOG_NO, LOG_PERHAPS, LOG_YES } is_log; /* see files_skip_write */
    bool is_from_replay;
    bool is_link; /* symbolic, or a hard link to a file that is not the replacement's */
} own_file;

static inline const char *place_of(const own_file *own)
{
    return own->shadow ? own->shadow : own->path;
}

static inline int number_at(const task *own, int place)
{
    return (int)own->call.arguments[place];
}

static inline bool has_file_id(const vecenv_buffer *ids, file_id id)
{
    FOR_EACH (const file_id, known, ids) {
        if (is_same_file(*known, id)) {
            return true;
        }
    }
    return false;
}

/* live.c */

/* One of the envs' threads or of their children's that is not traced yet, or 0. */
pid_t live_next_thread(const tracer *self);

/* Once all are traced. */
void live_take_stock(tracer *self);

/* tasks.c */

/* NULL if the thread is not traced. */
task *find_task(const tracer *self, pid_t thread);

/* Kills what the replay started to do a job in the background, since that was done already. */
void kill_background_jobs(const tracer *self);

/* Whether any traced process has that file open. */
bool tracer_sees_open(const tracer *self, file_id id);

/* The thread makes `call` instead of its own. */
void task_rewrite(task *own, const system_call *call);

/* Its call is not made, and gives this result. */
void task_fake_result(task *own, int64_t result);

/* cleanup.c */

/* Keeps the files that the env still has open and removes the replay's others; with `is_abandoned`,
 * removes them all. */
void files_finish(tracer *self, bool is_abandoned);

/* Removes the replay's files and exits, which kills all that is traced. */
_Noreturn void tracer_give_up(tracer *self);

/* Likewise. `reason` ends the sentence "It was stopped before it ...". */
__attribute__((format(printf, 2, 3))) _Noreturn void tracer_stop(tracer *self, const char *reason,
                                                                 ...);

/* Gives up if there is no memory. */
char *tracer_strdup(tracer *self, const char *text);
void backup_name(const char *path, bool is_spare, char kept[PATH_MAX]);

/* trace_loop.c */

/* Waits for a byte on the socket, attaches, and answers with an errno. */
_Noreturn void tracer_run(tracer *self, int socket);

/* system_calls.c */

void calls_enter(tracer *self, task *own);
void calls_exit(tracer *self, task *own);

/* paths.c */

/* False if the call takes no path. */
bool paths_enter(tracer *self, task *own);

/* own_files.c. Paths are absolute, here and below. */

bool files_is_own(const tracer *self, const struct stat *file);
bool files_has_changed(const tracer *self, const struct stat *file);
own_file *own_file_at(const tracer *self, const char *path);
own_file *own_file_of(const tracer *self, const struct stat *file);

/* The replacement has made the name, but not the file that it leads to. */
bool own_file_leads_elsewhere(const tracer *self, const own_file *own);

/* For a call that changes the file, and not its name. */
own_file *own_content_at(const tracer *self, const char *path);
bool path_is_within(const char *path, const char *folder);

/* The innermost folder around it that the replacement has made, or NULL. */
const own_file *own_folder_of(const tracer *self, const char *path);

/* `is_private`: it is made as mkstemp and mkdtemp make them. */
bool path_is_scratch(const tracer *self, const char *path, bool is_private);

/* For a file that takes the place of one of the predecessor's. */
own_file *own_files_add(tracer *self, const char *path);
own_file *own_files_add_new(tracer *self, const char *path, bool is_private);

/* files.c */

/* Whether the call is a plain write of text, which bears a gap where other formats do not. */
bool writes_text(const task *own);

/* For a write to an own file. True if it is to be skipped. */
bool files_skip_write(tracer *self, const task *own, const struct stat *file);

/* `path_at` and `flags_at` are the places of those arguments; `flags_at` is -1 for creat. */
void files_open(tracer *self, task *own, const char *path, int path_at, int flags_at);
void files_look(tracer *self, task *own, const char *path, int path_at);
void files_make(tracer *self, task *own, const char *path, bool is_private);
void files_remove(tracer *self, task *own, const char *path, bool is_folder);
void files_rename(tracer *self, task *own, const char *from, const char *to, bool may_replace);
void files_truncate(tracer *self, task *own, const char *path, off_t size);
void files_change_mode(tracer *self, task *own, const char *path);
void files_set_times(tracer *self, task *own, const char *path);
void files_record_created(tracer *self, task *own, bool is_made);

/* sockets.c */

/* In a line of a table in /proc. */
const char *column_of(const char *line, int index);

/* For a socket that was connected before the tracing began. */
bool socket_leads_outside(const tracer *self, file_id id);

/* For a call that connects a socket or sends to an address: true if the peer may be a process that
 * is not traced. `name` describes the peer. */
bool sockets_reach_outside(tracer *self, const task *own, uint64_t address, size_t size,
                           char name[PATH_MAX]);

#endif
