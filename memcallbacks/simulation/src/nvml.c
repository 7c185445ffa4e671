// NVML, the driver's view of a device. It sees all devices, and does not count as starting CUDA.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "simulation.h"

enum { NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, VERSION_MISMATCH = 25, UUID_TEXT_SIZE = 41 };

typedef struct {
  uint64_t total, free, used;
} Memory;

typedef struct {
  unsigned version;
  uint64_t total, reserved, free, used;
} Memory2;

// Every version of the struct begins so.
typedef struct {
  unsigned pid;
  uint64_t used;
} Process;

API int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = machine_device_count();
  return SUCCESS;
}

API int nvmlDeviceGetHandleByIndex_v2(int index, Device **device) {
  *device = machine_device(index);
  return *device ? SUCCESS : NOT_FOUND;
}

API int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Device **device) {
  unsigned bus;
  return sscanf(id, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus, device) : NOT_FOUND;
}

API int nvmlDeviceGetUUID(const Device *device, char *text, unsigned size) {
  if (size < UUID_TEXT_SIZE) return INSUFFICIENT_SIZE;
  unsigned char uuid[16];
  device_uuid(device, uuid);
  text += sprintf(text, "GPU");
  for (int i = 0; i < 16; i++) {
    bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += sprintf(text, "%s%02x", starts_group ? "-" : "", uuid[i]);
  }
  return SUCCESS;
}

API int nvmlDeviceGetHandleByUUID(const char *wanted, Device **device) {
  for (int index = 0; (*device = machine_device(index)); index++) {
    char uuid[UUID_TEXT_SIZE];
    nvmlDeviceGetUUID(*device, uuid, sizeof uuid);
    if (!strcmp(uuid, wanted)) return SUCCESS;
  }
  return NOT_FOUND;
}

API int nvmlDeviceGetName(const Device *device, char *text, unsigned size) {
  snprintf(text, size, "%s", card()->name);
  return SUCCESS;
}

// What the driver keeps for itself, and CUDA leaves out of the capacity: here, the rest of the last GiB.
static size_t reserve(void) { return 1024 * MIB - card()->capacity % (1024 * MIB); }

// The first version counts the reserve as used. The second, which nvidia-smi shows, has it apart.
API int nvmlDeviceGetMemoryInfo(const Device *device, Memory *memory) {
  size_t used = bytes_in_use(device);
  *memory = (Memory){card()->capacity + reserve(), card()->capacity - used, used + reserve()};
  return SUCCESS;
}

API int nvmlDeviceGetMemoryInfo_v2(const Device *device, Memory2 *memory) {
  if (memory->version != (2 << 24 | sizeof *memory)) return VERSION_MISMATCH;
  Memory first;
  nvmlDeviceGetMemoryInfo(device, &first);
  *memory = (Memory2){memory->version, first.total, reserve(), first.free, first.used - reserve()};
  return SUCCESS;
}

API int nvmlDeviceGetGpuFabricInfoV(const Device *device, unsigned char *info) {
  enum { STATE_OFFSET = 28, NO_FABRIC = 0 };
  info[STATE_OFFSET] = NO_FABRIC;
  return SUCCESS;
}

// Each process has the cards to itself.
API int nvmlDeviceGetComputeRunningProcesses(const Device *device, unsigned *count, Process *processes) {
  unsigned room = *count;
  *count = device->has_context;
  if (*count > room) return INSUFFICIENT_SIZE;
  if (*count) *processes = (Process){getpid(), bytes_in_use(device)};
  return SUCCESS;
}
ALIASES(nvmlDeviceGetComputeRunningProcesses, nvmlDeviceGetComputeRunningProcesses_v2,
        nvmlDeviceGetComputeRunningProcesses_v3);
