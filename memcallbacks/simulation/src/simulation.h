// What the files of the simulated GPU share.
//
// Each exported function stands in for the NVIDIA call of that name. No NVIDIA header is needed: constants
// and the leading fields of structs are repeated where they are used, and a function leaves out the last
// arguments if it does not read them.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define API __attribute__((visibility("default")))
#define MIB ((size_t)1 << 20)

// More exported names for a function of the same file.
#define ALIASES(function, ...) API __attribute__((alias(#function))) __typeof__(function) __VA_ARGS__

// Returns a call's error, if it has one.
#define TRY(call)            \
  do {                       \
    int error = (call);      \
    if (error) return error; \
  } while (0)

// The runtime and the driver agree on these numbers. Success is 0 in every library.
enum {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INITIALIZATION_ERROR = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  NOT_READY = 600,
  NOT_SUPPORTED = 801,
};
enum { CUDNN_NOT_SUPPORTED = 3000, NCCL_NOT_SUPPORTED = 5 };
enum { CUDA_VERSION = 13000, CLOCK_KHZ = 1400000 };

// The model of all the devices, as cards.py describes it.
typedef struct {
  char name[64];
  size_t capacity, context_size;
  int major, minor, multiprocessors, threads_per_multiprocessor, shared_memory;
} Card;

typedef struct {
  int index;  // on the machine, whatever CUDA_VISIBLE_DEVICES says
  atomic_bool has_context;
  size_t used, peak;  // without the context
} Device;

typedef struct Stream Stream;

// errors.c
int fail(int error);
int refuse(const char *call, int error);
const char *refusal(void);

// devices.c
const Card *card(void);
int machine_device_count(void);
Device *machine_device(int index);
Device *visible_device(int ordinal);
int current_ordinal(void);
Device *current_device(void);
int start(void);
int use_context(void);

// properties.c
void device_uuid(const Device *device, unsigned char uuid[16]);

// memory.c
size_t bytes_in_use(const Device *device);
size_t bytes_free(const Device *device);

// values.c
void clear(void *address, size_t size);
void copy(void *to, const void *from, size_t size);

// streams.c
void keep_busy(Stream *stream, int64_t nanoseconds);

// doubts.c
typedef enum { VALUE_READ, NO_WORKSPACE, NO_BUFFERS } Doubt;  // as in doubts.py
void doubt(Doubt kind);

// handles.c
int make_handle(void **handle);
