#include "ipc/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "ipc/clock.h"

enum { LOWEST_DESCRIPTOR = 8, RESERVE_CHUNK = 4 << 20 };

int descriptor_move_up(int descriptor)
{
    if (descriptor < 0) {
        return -1;
    }
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, LOWEST_DESCRIPTOR);
    int error = errno;
    close(descriptor);
    errno = error;
    return moved;
}

void descriptor_close(int *descriptor)
{
    if (*descriptor >= 0) {
        close(*descriptor);
        *descriptor = -1;
    }
}

static int create_in_dev_shm(const char *label)
{
    char name[96];
    snprintf(name, sizeof name, "/%s.%d-%.9f", label, (int)syscall(SYS_gettid), clock_now());
    int segment = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    if (segment >= 0) {
        shm_unlink(name);
    }
    return segment;
}

int segment_create(const char *label)
{
    /* A memfd is not capped by the size of /dev/shm, and can be sealed: a worker that truncated
     * the segment would otherwise end the learner with a SIGBUS. */
    int segment = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (segment >= 0) {
        fcntl(segment, F_ADD_SEALS, F_SEAL_SHRINK);
    } else {
        segment = create_in_dev_shm(label);
    }
    return descriptor_move_up(segment);
}

bool segment_is_memfd(int segment)
{
    int seals = fcntl(segment, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_SHRINK);
}

int segment_reserve(int segment, size_t offset, size_t size)
{
    /* Nothing caps a memfd, so an impossible size would meet the OOM killer, not an error. */
    struct sysinfo machine;
    if (sysinfo(&machine) == 0 && size / machine.mem_unit > machine.totalram + machine.totalswap) {
        return ENOMEM;
    }
    /* Past this limit, the kernel would end the caller with SIGXFSZ. */
    struct rlimit largest_file;
    if (getrlimit(RLIMIT_FSIZE, &largest_file) == 0 && offset + size > largest_file.rlim_cur) {
        return EFBIG;
    }
    /* A signal undoes the whole call, so a profiler's timer could starve one large call. */
    for (size_t done = 0; done < size;) {
        size_t chunk = size - done < RESERVE_CHUNK ? size - done : RESERVE_CHUNK;
        int error = posix_fallocate(segment, (off_t)(offset + done), (off_t)chunk);
        if (error == 0) {
            done += chunk;
        } else if (error != EINTR) {
            return error;
        }
    }
    return 0;
}

void segment_release(int segment, size_t offset, size_t size)
{
    fallocate(segment, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size);
}

static int map_as(int access, int flags, int segment, size_t offset, size_t size, mapping *map)
{
    void *base = mmap(NULL, size, access, flags, segment, (off_t)offset);
    if (base == MAP_FAILED) {
        return errno;
    }
    madvise(base, size, MADV_DONTFORK);
    *map = (mapping){base, size};
    return 0;
}

int segment_map(int segment, size_t offset, size_t size, mapping *map)
{
    return map_as(PROT_READ | PROT_WRITE, MAP_SHARED, segment, offset, size, map);
}

int segment_map_privately(int segment, size_t offset, size_t size, mapping *map)
{
    return map_as(PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, segment, offset, size, map);
}

int segment_map_to_read(int segment, size_t size, mapping *map)
{
    return map_as(PROT_READ, MAP_SHARED, segment, 0, size, map);
}

void segment_unmap(mapping *map)
{
    if (map->base) {
        munmap(map->base, map->size);
    }
    *map = (mapping){0};
}
