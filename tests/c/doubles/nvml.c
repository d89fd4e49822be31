/* Stands in for NVML, with two GPUs. Each line of the file "nvml" is a process: its GPU, C or G for
 * its list, its pid and its bytes. */
#include <stdio.h>
#include <stdlib.h>

typedef struct process {
    unsigned pid;
    unsigned long long bytes;
    unsigned instances[2];
} process;

static char devices[] = "01";

static int list(const char *device, char kind, unsigned *count, process *out)
{
    FILE *file = fopen("nvml", "r");
    *count = 0;
    for (char line[64], *rest; file && fgets(line, sizeof line, file);) {
        if (line[0] == *device && line[2] == kind) {
            out[*count].pid = (unsigned)strtoul(line + 3, &rest, 10);
            out[(*count)++].bytes = strtoull(rest, NULL, 10);
        }
    }
    return file ? fclose(file) : 1;
}

int nvmlInit_v2(void)
{
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, char **device)
{
    *device = &devices[index];
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(const char *device, unsigned *count, process *out)
{
    return list(device, 'C', count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v2(const char *device, unsigned *count, process *out)
{
    return list(device, 'G', count, out);
}
