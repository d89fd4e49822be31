/* A thread that ptrace has stopped at a system call. All that depends on the processor is here. */
#ifndef RUNTIME_OS_TRACEE_H
#define RUNTIME_OS_TRACEE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { SYSCALL_ARGUMENTS = 6 };

typedef struct system_call {
    long number;
    uint64_t arguments[SYSCALL_ARGUMENTS];
    uint64_t stack;
} system_call;

/* At the call's entry. */
bool tracee_get_call(pid_t thread, system_call *call);
void tracee_set_call(pid_t thread, const system_call *call);

/* At its exit. A result is negative for an errno. */
int64_t tracee_get_result(pid_t thread);

/* Also puts back the arguments, which the caller expects to find in their registers. */
void tracee_set_result(pid_t thread, const system_call *original, int64_t result);

bool tracee_read(pid_t thread, uint64_t address, void *out, size_t size);
bool tracee_read_string(pid_t thread, uint64_t address, char *out, size_t size);

/* Copies a string to the unused part of the thread's stack, and returns its address there, or 0. */
uint64_t tracee_push_string(pid_t thread, const system_call *call, const char *string);

#endif
