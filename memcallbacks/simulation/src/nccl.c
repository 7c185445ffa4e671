// NCCL. No data passes between ranks and none waits for another, so one process can play any rank.
#include <stdlib.h>
#include <string.h>

#include "simulation.h"

typedef struct {
  int rank, size;
} Communicator;

typedef struct {
  char bytes[128];
} Id;

API int ncclGetUniqueId(Id *id) {
  memset(id, 0, sizeof *id);
  return SUCCESS;
}

// It is never freed, since torch's watchdog may end a communicator that another thread still uses.
API int ncclCommInitRank(Communicator **communicator, int size, Id id, int rank) {
  doubt(NO_BUFFERS);
  *communicator = malloc(sizeof **communicator);
  **communicator = (Communicator){rank, size};
  return SUCCESS;
}
ALIASES(ncclCommInitRank, ncclCommInitRankConfig);

API int ncclCommInitAll(Communicator **communicators, int size) {
  for (int rank = 0; rank < size; rank++) ncclCommInitRank(&communicators[rank], size, (Id){0}, rank);
  return SUCCESS;
}

// If there are other ranks, only they could tell how many are in the new group, so its size is unknown: 0.
API int ncclCommSplit(const Communicator *parent, int color, int key, Communicator **communicator) {
  return ncclCommInitRank(communicator, parent->size == 1 ? 1 : 0, (Id){0}, key);
}

API int ncclCommCount(const Communicator *communicator, int *size) {
  *size = communicator->size;
  return *size ? SUCCESS : refuse("ncclCommCount after ncclCommSplit", NCCL_NOT_SUPPORTED);
}

API int ncclCommUserRank(const Communicator *communicator, int *rank) {
  *rank = communicator->rank;
  return SUCCESS;
}

API int ncclCommGetAsyncError(const Communicator *communicator, int *error) {
  *error = SUCCESS;
  return SUCCESS;
}

API int ncclRedOpCreatePreMulSum(int *reduction) {
  *reduction = 0;
  return SUCCESS;
}

static size_t item_size(int type) {
  static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // by ncclDataType_t; the rest are float8
  return (size_t)type < sizeof sizes / sizeof *sizes ? sizes[type] : 1;
}

// Every rank seems to send what this one does, which is what DDP's check of the parameters expects.
API int ncclAllGather(const void *mine, char *all, size_t count, int type, const Communicator *communicator) {
  enum { INT32 = 2, UINT64 = 5 };
  if (!communicator->size && type >= INT32 && type <= UINT64) {  // these are sizes, which the caller reads
    return refuse("ncclAllGather of integers after ncclCommSplit", NCCL_NOT_SUPPORTED);
  }
  size_t size = count * item_size(type);
  for (int rank = 0; rank < communicator->size; rank++) copy(all + rank * size, mine, size);
  return SUCCESS;
}
ALIASES(ncclAllGather, ncclAllGatherConfig);
