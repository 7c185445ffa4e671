// What a device says of itself. Torch sizes the scratch of its reductions by these limits.
#include <stdio.h>
#include <string.h>

#include "simulation.h"

// A cudaDeviceAttr, and where struct cudaDeviceProp holds it in CUDA 12 and 13: 0 if it does not.
typedef struct {
  int attribute, offsets[2], value;
} Property;

enum { CUDA_12, CUDA_13 };
enum { UUID_OFFSET = 256, CAPACITY_OFFSET = 288 };
static const size_t STRUCT_SIZES[] = {1032, 1008};

// The device's property at a position, or one with the attribute 0 past the last.
static Property property(const Device *device, size_t position) {
  const Card *c = card();
  const Property all[] = {
      {1, {320, 320}, 1024},                            // maxThreadsPerBlock
      {2, {324, 324}, 1024},                            // maxThreadsDim
      {3, {328, 328}, 1024},                            //
      {4, {332, 332}, 64},                              //
      {5, {336, 336}, INT32_MAX},                       // maxGridSize
      {6, {340, 340}, 65535},                           //
      {7, {344, 344}, 65535},                           //
      {8, {296, 296}, 48 * 1024},                       // sharedMemPerBlock
      {9, {352, 352}, 64 * 1024},                       // totalConstMem
      {10, {308, 308}, 32},                             // warpSize
      {12, {304, 304}, 65536},                          // regsPerBlock
      {13, {348, 0}, CLOCK_KHZ},                        // clockRate
      {16, {388, 384}, c->multiprocessors},             // multiProcessorCount
      {33, {584, 568}, device->index},                  // pciBusID
      {36, {608, 0}, CLOCK_KHZ},                        // memoryClockRate
      {37, {612, 592}, 5120},                           // memoryBusWidth
      {38, {616, 596}, 40 * MIB},                       // l2CacheSize
      {39, {624, 604}, c->threads_per_multiprocessor},  // maxThreadsPerMultiProcessor
      {41, {604, 588}, true},                           // unifiedAddressing
      {75, {360, 360}, c->major},                       // major
      {76, {364, 364}, c->minor},                       // minor
      {81, {640, 624}, c->shared_memory + 1024},        // sharedMemPerMultiprocessor
      {82, {648, 632}, 65536},                          // regsPerMultiprocessor
      {95, {688, 668}, true},                           // cooperativeLaunch
      {97, {696, 672}, c->shared_memory},               // sharedMemPerBlockOptin
      {106, {712, 688}, 32},                            // maxBlocksPerMultiProcessor
      {115, {744, 720}, true},                          // memoryPoolsSupported
  };
  return position < sizeof all / sizeof *all ? all[position] : (Property){0};
}

void device_uuid(const Device *device, unsigned char uuid[16]) {
  memcpy(uuid, "memcallbacks", 12);
  memcpy(uuid + 12, &device->index, 4);
}

static int get_properties(char *properties, int ordinal, int version) {
  TRY(start());
  const Device *device = visible_device(ordinal);
  if (!device) return fail(INVALID_DEVICE);
  memset(properties, 0, STRUCT_SIZES[version]);
  snprintf(properties, UUID_OFFSET, "%s", card()->name);
  device_uuid(device, (unsigned char *)properties + UUID_OFFSET);
  memcpy(properties + CAPACITY_OFFSET, &card()->capacity, sizeof(size_t));
  Property each;
  for (size_t position = 0; (each = property(device, position)).attribute; position++) {
    // Some fields are wider than an int, and their upper bytes stay 0.
    if (each.offsets[version]) memcpy(properties + each.offsets[version], &each.value, sizeof(int));
  }
  return SUCCESS;
}

API int cudaGetDeviceProperties_v2(char *to, int ordinal) { return get_properties(to, ordinal, CUDA_12); }
API int cudaGetDeviceProperties(char *to, int ordinal) { return get_properties(to, ordinal, CUDA_13); }

// The attributes that are not listed are features, which the device then lacks.
API int cudaDeviceGetAttribute(int *value, int attribute, int ordinal) {
  TRY(start());
  const Device *device = visible_device(ordinal);
  if (!device) return fail(INVALID_DEVICE);
  Property each;
  size_t position = 0;
  do {
    each = property(device, position++);
  } while (each.attribute && each.attribute != attribute);
  *value = each.value;
  return SUCCESS;
}
ALIASES(cudaDeviceGetAttribute, cuDeviceGetAttribute);

API int cudaDeviceGetPCIBusId(char *text, int size, int ordinal) {
  const Device *device = visible_device(ordinal);
  if (!device) return fail(INVALID_DEVICE);
  snprintf(text, size, "0000:%02X:00.0", device->index);
  return SUCCESS;
}
