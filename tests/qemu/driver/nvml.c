/* The benchmarks' NVML, made to find its GPUs in /proc and to hold them open until the process ends. */
#define nvmlInitWithFlags replaced_init
#define nvmlDeviceGetCount_v2 replaced_count
#define nvmlDeviceGetHandleByIndex_v2 replaced_by_index
#define nvmlDeviceGetHandleByPciBusId_v2 replaced_by_bus_id
#define nvmlDeviceGetIndex replaced_index
#define nvmlDeviceGetMinorNumber replaced_minor
#include "../../../benchmarks/nvml.c"
#undef nvmlInitWithFlags
#undef nvmlDeviceGetCount_v2
#undef nvmlDeviceGetHandleByIndex_v2
#undef nvmlDeviceGetHandleByPciBusId_v2
#undef nvmlDeviceGetIndex
#undef nvmlDeviceGetMinorNumber

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

enum { NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, NVIDIA_MAJOR = 195, CONTROL_MINOR = 255, BUSES = 32 };

static struct { int is_open; unsigned index, minor; } cards[BUSES];
static unsigned count;

/* A missing node is made, as NVIDIA's libraries have nvidia-modprobe do. */
static int hold(const char *path, unsigned minor) {
    if (mknod(path, S_IFCHR, makedev(NVIDIA_MAJOR, minor)) == 0) chmod(path, 0666);
    return open(path, O_RDWR | O_CLOEXEC) >= 0;
}

static int read_minor(Gpu gpu, unsigned *minor) {
    char path[64], line[128];
    int is_found = 0;
    snprintf(path, sizeof path, "/proc/driver/nvidia/gpus/0000:%02lx:00.0/information", gpu);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    while (fgets(line, sizeof line, file)) is_found |= sscanf(line, "Device Minor: %u", minor) == 1;
    fclose(file);
    return is_found;
}

int nvmlInitWithFlags(unsigned flags) {
    char path[32];
    if (!hold("/dev/nvidiactl", CONTROL_MINOR)) return DRIVER_NOT_LOADED;
    for (Gpu gpu = 1; gpu < BUSES; gpu++) {
        if (cards[gpu].is_open || !read_minor(gpu, &cards[gpu].minor)) continue;
        snprintf(path, sizeof path, "/dev/nvidia%u", cards[gpu].minor);
        cards[gpu].is_open = hold(path, cards[gpu].minor);
        if (cards[gpu].is_open) cards[gpu].index = count++;
    }
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(char *id, Gpu *out) {
    return sscanf(id, "%*x:%lx", out) == 1 && *out < BUSES && cards[*out].is_open ? 0 : NOT_FOUND;
}

CALL(DeviceGetCount_v2, *out = count, unsigned *out)
NUMBER(Index, cards[gpu].index)
NUMBER(MinorNumber, cards[gpu].minor)
