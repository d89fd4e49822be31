#include "runtime/os/tracee.h"

#include <elf.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

/* The kernel takes addresses and numbers in the same arguments. */
/* NOLINTBEGIN(performance-no-int-to-ptr) */

typedef struct user_regs_struct registers;

/* Below the stack pointer, a function may use this much without moving it. */
enum { RED_ZONE = 128, SMALLEST_PAGE = 4096 };

#if defined(__x86_64__)
#define NUMBER(r) (r).orig_rax
#define RESULT(r) (r).rax
#define STACK(r) (r).rsp
#define ARGUMENTS(r) &(r).rdi, &(r).rsi, &(r).rdx, &(r).r10, &(r).r8, &(r).r9
#elif defined(__aarch64__)
#define NUMBER(r) (r).regs[8]
#define RESULT(r) (r).regs[0]
#define STACK(r) (r).sp
#define ARGUMENTS(r) (r).regs, (r).regs + 1, (r).regs + 2, (r).regs + 3, (r).regs + 4, (r).regs + 5
#else
#error "vecenv is written for x86-64 and arm64"
#endif

static bool move_registers(bool is_set, pid_t thread, uintptr_t kind, void *data, size_t size)
{
    struct iovec span = {data, size};
    return ptrace(is_set ? PTRACE_SETREGSET : PTRACE_GETREGSET, thread, (void *)kind, &span) == 0;
}

static registers get_registers(pid_t thread, bool *is_read)
{
    registers all = {0};
    *is_read = move_registers(false, thread, NT_PRSTATUS, &all, sizeof all);
    return all;
}

bool tracee_get_call(pid_t thread, system_call *call)
{
    bool is_read;
    registers all = get_registers(thread, &is_read);
    unsigned long long *const arguments[] = {ARGUMENTS(all)};
    *call = (system_call){.number = (long)NUMBER(all), .stack = STACK(all)};
    for (size_t i = 0; i < SYSCALL_ARGUMENTS; i++) {
        call->arguments[i] = *arguments[i];
    }
    return is_read;
}

static void put(pid_t thread, const system_call *call, const int64_t *result)
{
    bool is_read;
    registers all = get_registers(thread, &is_read);
    unsigned long long *const arguments[] = {ARGUMENTS(all)};
    for (size_t i = 0; i < SYSCALL_ARGUMENTS; i++) {
        *arguments[i] = call->arguments[i];
    }
    NUMBER(all) = (unsigned long long)call->number;
    if (result) {
        RESULT(all) = (unsigned long long)*result;
    }
    if (is_read) {
        move_registers(true, thread, NT_PRSTATUS, &all, sizeof all);
    }
}

void tracee_set_call(pid_t thread, const system_call *call)
{
    put(thread, call, NULL);
#ifdef __aarch64__
    int number = (int)call->number;
    move_registers(true, thread, NT_ARM_SYSTEM_CALL, &number, sizeof number);
#endif
}

int64_t tracee_get_result(pid_t thread)
{
    bool is_read;
    registers all = get_registers(thread, &is_read);
    return is_read ? (int64_t)RESULT(all) : -1;
}

void tracee_set_result(pid_t thread, const system_call *original, int64_t result)
{
    put(thread, original, &result);
}

bool tracee_read(pid_t thread, uint64_t address, void *out, size_t size)
{
    struct iovec here = {out, size};
    struct iovec there = {(void *)address, size};
    return process_vm_readv(thread, &here, 1, &there, 1, 0) == (ssize_t)size;
}

bool tracee_read_string(pid_t thread, uint64_t address, char *out, size_t size)
{
    /* A page at a time, since the one after the string may not be mapped. */
    for (size_t done = 0, part; done < size; done += part) {
        part = SMALLEST_PAGE - (address + done) % SMALLEST_PAGE;
        part = part < size - done ? part : size - done;
        if (!tracee_read(thread, address + done, out + done, part)) {
            return false;
        }
        if (memchr(out + done, '\0', part)) {
            return true;
        }
    }
    return false;
}

uint64_t tracee_push_string(pid_t thread, const system_call *call, const char *string)
{
    size_t size = strlen(string) + 1;
    uint64_t address = call->stack - RED_ZONE - size;
    struct iovec here = {(void *)string, size};
    struct iovec there = {(void *)address, size};
    return process_vm_writev(thread, &here, 1, &there, 1, 0) == (ssize_t)size ? address : 0;
}

/* NOLINTEND(performance-no-int-to-ptr) */
