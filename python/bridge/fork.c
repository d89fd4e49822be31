#include <errno.h>
#include <unistd.h>

#include "bridge.h"

pid_t fork_python(void)
{
    PyOS_BeforeFork();
    pid_t pid = fork();
    int error = errno;
    if (pid == 0) {
        PyOS_AfterFork_Child();
    } else {
        PyOS_AfterFork_Parent();
    }
    errno = error;
    return pid;
}
