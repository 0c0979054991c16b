/* An NVML with GPUS idle H100s, which have profiling counters and every batched field.
 * host.py has other functions say "not supported", and latency.c says how long a call takes. */
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

typedef uintptr_t Gpu; /* Its bus number, which is its index plus one. */
enum { NOT_SUPPORTED = 3, TIMEOUT = 10, LINK_COUNT = 91, LINK_STATE = 165, FIRST_OF_BLACKWELL = 201, UNSIGNED_64 = 3 };
enum { MEMORY_TEMP = 82, ENERGY = 83, DATA_TX = 138, DATA_RX = 139 };

void spend(const char *function, int times);

#ifndef CHANGING /* If set, the gauges move by the second and the energy and the traffic rise, as under a load. */
#define CHANGING 0
#endif
#define WOBBLE (CHANGING * (time(0) % 7))

#define CALL(name, body, ...) int nvml##name(__VA_ARGS__) { spend(__func__, 1); body; return 0; }
#define NUMBER(name, number) CALL(DeviceGet##name, *out = number, Gpu gpu, unsigned *out)
#define PAIR(name, a, b) CALL(DeviceGet##name, *x = a; *y = b, Gpu gpu, unsigned *x, unsigned *y)
#define TEXT(name, ...) CALL(DeviceGet##name, snprintf(out, size, __VA_ARGS__), Gpu gpu, char *out, unsigned size)

CALL(InitWithFlags, , unsigned flags)
CALL(Shutdown, , void)
CALL(SystemGetDriverVersion, snprintf(out, size, "580.95.05"), char *out, unsigned size)
CALL(DeviceGetCount_v2, *out = GPUS, unsigned *out)
CALL(DeviceGetHandleByIndex_v2, *out = index + 1, unsigned index, Gpu *out)
CALL(DeviceGetHandleByPciBusId_v2, sscanf(id, "00000000:%lx", out), char *id, Gpu *out)
const char *nvmlErrorString(int code) { return "simulated error"; }

TEXT(Name, "NVIDIA H100 80GB HBM3 (simulated)")
TEXT(UUID, "GPU-%08lx-0000-0000-0000-000000000000", gpu)
NUMBER(Index, gpu - 1)
NUMBER(MinorNumber, gpu - 1)
NUMBER(PowerUsage, 71250 + 1111 * WOBBLE)
NUMBER(PowerManagementLimit, 700000)
NUMBER(PcieReplayCounter, 0)
NUMBER(GraphicsRunningProcesses_v3, 0)
PAIR(MigMode, 0, 0)
PAIR(PowerManagementLimitConstraints, 200000, 700000)
PAIR(EncoderUtilization, 0, 200000)
PAIR(DecoderUtilization, 0, 200000)
CALL(DeviceGetTemperature, *out = 34 + WOBBLE, Gpu gpu, int sensor, unsigned *out)
CALL(DeviceGetTemperatureV, out[2] = 34 + WOBBLE, Gpu gpu, int *out)
CALL(DeviceGetClockInfo, *out = 345 + 15 * WOBBLE, Gpu gpu, int clock, unsigned *out)
CALL(DeviceGetMaxClockInfo, *out = 1980, Gpu gpu, int clock, unsigned *out)
CALL(DeviceGetPcieThroughput, *out = 500, Gpu gpu, int direction, unsigned *out)
CALL(DeviceGetUtilizationRates, out[0] = out[1] = 1 + WOBBLE, Gpu gpu, unsigned *out)
CALL(DeviceGetMemoryInfo_v2, out[1] = 80ULL << 30; out[2] = out[4] = 1 << 30; out[3] = 78ULL << 30, Gpu gpu, uint64_t *out)

#ifdef PIDS /* These processes are spread evenly over the GPUs. */
static const unsigned pids[] = PIDS;
enum { EACH = sizeof pids / sizeof *pids / GPUS, INSUFFICIENT_SIZE = 7 };
struct Process { unsigned pid; uint64_t memory; unsigned instance, compute_instance; };
struct Load { unsigned pid; uint64_t time; unsigned sm, memory, encoder, decoder; };
#define LIST(...) spend(__func__, 1); unsigned room = out ? *count : 0; *count = EACH; \
    if (room < EACH) return INSUFFICIENT_SIZE; \
    for (int i = 0; i < EACH; i++) out[i] = (__typeof__(*out)){pids[(gpu - 1) * EACH + i], __VA_ARGS__}; \
    return 0;
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count, struct Process *out) { LIST(1 << 30, ~0U, ~0U) }
int nvmlDeviceGetProcessUtilization(Gpu gpu, struct Load *out, unsigned *count, uint64_t since) { LIST(since + 1, 10, 5) }
#else
NUMBER(ComputeRunningProcesses_v3, 0)
#endif

CALL(EventSetCreate, *out = 1, uintptr_t *out)
CALL(DeviceRegisterEvents, , Gpu gpu, uint64_t kinds, void *set)
int nvmlEventSetWait_v2(void *set, void *event, unsigned ms) { usleep(1000 * ms); return TIMEOUT; }

struct Entry { unsigned field, scope; int64_t time, latency; unsigned type, status; uint64_t value; };
int nvmlDeviceGetFieldValues(Gpu gpu, int count, struct Entry *entries) {
    spend(__func__, count);
    for (struct Entry *entry = entries; entry < entries + count; entry++) {
        entry->time = time(0) * 1000000;
        entry->type = UNSIGNED_64;
#ifdef HGX
        entry->value = entry->field == LINK_COUNT ? 18 : entry->field == LINK_STATE;
        entry->status = entry->field >= FIRST_OF_BLACKWELL ? NOT_SUPPORTED : 0;
#else
        entry->value = 0; /* No links, and no errors. */
#endif
        if (CHANGING && entry->field == MEMORY_TEMP) entry->value = 40 + WOBBLE;
        if (CHANGING && (entry->field == ENERGY || entry->field == DATA_TX || entry->field == DATA_RX)) entry->value = 1000 * time(0);
    }
    return 0;
}

/* The caller zeroes the request, and so reads every metric as a successful 0. */
CALL(GpmQueryDeviceSupport, out[1] = 1, Gpu gpu, unsigned *out)
CALL(GpmSampleAlloc, *out = 1, uintptr_t *out)
CALL(GpmSampleGet, , Gpu gpu, void *sample)
CALL(GpmMetricsGet, , void *request)

#ifdef HGX /* What health reads on a board with switches. */
NUMBER(CurrPcieLinkWidth, 16)
NUMBER(CurrPcieLinkGeneration, 5)
NUMBER(MaxPcieLinkGeneration, 5)
CALL(DeviceGetCurrentClocksEventReasons, *out = 1, Gpu gpu, uint64_t *out)
CALL(DeviceGetMarginTemperature, out[1] = 53 - WOBBLE, Gpu gpu, int *out)
CALL(DeviceGetGpuFabricInfoV, out[28] = 3, Gpu gpu, unsigned char *out)
CALL(DeviceGetSramEccErrorStatus, , Gpu gpu, void *out)
CALL(DeviceGetUnrepairableMemoryFlag_v1, , Gpu gpu, void *out)
CALL(DeviceGetRepairStatus, , Gpu gpu, void *out)
CALL(DeviceGetNvLinkRemoteDeviceType, *out = 2, Gpu gpu, unsigned link, unsigned *out)
int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *out) {
    spend(__func__, 1);
    *out = 1;
    return link < 18 ? 0 : NOT_SUPPORTED;
}
#endif
