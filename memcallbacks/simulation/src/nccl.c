// NCCL. Small gathers and broadcasts carry their data between the ranks of one machine, since that is how
// ranks agree on shapes, paths and seeds. Reductions are kernels, and do nothing.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "simulation.h"

enum { SYSTEM_ERROR = 2, REMOTE_ERROR = 6, NO_COLOR = -1 };

// An ncclUniqueId: a private folder, in which rank 0 listens.
typedef struct {
  char folder[128];
} Id;

typedef struct {
  int rank, size;
  int *sockets;  // rank 0 has one to each rank, and each rank one to it. Null if one process has all ranks
} Communicator;

static bool transfer(int socket, void *data, size_t size, bool is_sending) {
  for (size_t done = 0; done < size;) {
    char *rest = (char *)data + done;
    ssize_t moved =
        is_sending ? send(socket, rest, size - done, MSG_NOSIGNAL) : recv(socket, rest, size - done, 0);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

// `all` has `size` bytes for each rank. Given this rank's, it fills in the others'.
static int exchange(const Communicator *c, char *all, size_t size) {
  bool ok = true;
  if (c->rank) {
    ok = transfer(c->sockets[0], all + c->rank * size, size, true) &&
         transfer(c->sockets[0], all, c->size * size, false);
  } else {
    for (int rank = 1; rank < c->size; rank++)
      ok = ok && transfer(c->sockets[rank], all + rank * size, size, false);
    for (int rank = 1; rank < c->size; rank++)
      ok = ok && transfer(c->sockets[rank], all, c->size * size, true);
  }
  return ok ? SUCCESS : REMOTE_ERROR;
}

static bool carries(const Communicator *c, size_t size) { return c->sockets && size <= LARGEST_COPY; }

static size_t item_size(int type) {
  static const size_t sizes[] = {1, 1, 4, 4, 8,
                                 8, 2, 4, 8, 2};  // by ncclDataType_t; the later ones are float8
  return (size_t)type < sizeof sizes / sizeof *sizes ? sizes[type] : 1;
}

API int ncclAllGather(const void *mine, char *all, size_t count, int type, const Communicator *c) {
  size_t size = count * item_size(type);
  copy(all + c->rank * size, mine, size);
  return carries(c, size) ? exchange(c, all, size) : SUCCESS;
}
ALIASES(ncclAllGather, ncclAllGatherConfig);

API int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, const Communicator *c) {
  size_t size = count * item_size(type);
  if (!carries(c, size)) return SUCCESS;
  char *all = calloc(c->size, size + 1);
  if (c->rank == root) copy(all + root * size, from, size);
  int error = exchange(c, all, size);
  copy(to, all + root * size, size);
  free(all);
  return error;
}
ALIASES(ncclBroadcast, ncclBroadcastConfig);

API int ncclBcast(void *data, size_t count, int type, int root, const Communicator *c) {
  return ncclBroadcast(data, data, count, type, root, c);
}

// Making and ending communicators

static Communicator *communicator(int rank, int size, int *sockets) {
  Communicator *c = malloc(sizeof *c);
  *c = (Communicator){rank, size, sockets};
  return c;
}

static bool accept_ranks(Communicator *c, const struct sockaddr_un *address) {
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  bool ok = !bind(listener, address, sizeof *address) && !listen(listener, c->size);
  for (int joined = 1; ok && joined < c->size; joined++) {
    int rank, peer = TEMP_FAILURE_RETRY(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
    ok = transfer(peer, &rank, sizeof rank, false) && rank > 0 && rank < c->size;
    if (ok) c->sockets[rank] = peer;
  }
  close(listener);
  unlink(address->sun_path);
  return ok;
}

static bool join_rank_0(Communicator *c, const struct sockaddr_un *address, const Id *id) {
  c->sockets[0] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  while (connect(c->sockets[0], address, sizeof *address)) {
    if (c->sockets[0] < 0 || access(id->folder, F_OK)) return false;
    usleep(1000);
  }
  return transfer(c->sockets[0], &c->rank, sizeof c->rank, true);
}

API int ncclGetUniqueId(Id *id) {
  *id = (Id){P_tmpdir "/memcallbacks-nccl-XXXXXX"};
  return mkdtemp(id->folder) ? SUCCESS : refuse("ncclGetUniqueId without a writable " P_tmpdir, SYSTEM_ERROR);
}

API int ncclCommInitRank(Communicator **result, int size, Id id, int rank) {
  Communicator *c = *result = communicator(rank, size, malloc(size * sizeof(int)));
  for (int peer = 0; peer < size; peer++) c->sockets[peer] = -1;
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%.100s/socket", id.folder);
  bool ok = rank ? join_rank_0(c, &address, &id) : accept_ranks(c, &address);
  if (!rank) rmdir(id.folder);
  return ok ? SUCCESS : refuse("ncclCommInitRank for ranks on several machines", SYSTEM_ERROR);
}
ALIASES(ncclCommInitRank, ncclCommInitRankConfig);

API int ncclCommInitAll(Communicator **results, int size) {
  for (int rank = 0; rank < size; rank++) results[rank] = communicator(rank, size, NULL);
  return SUCCESS;
}

// The ranks of one color make a communicator, in the order of their keys.
API int ncclCommSplit(const Communicator *parent, int color, int key, Communicator **result) {
  struct {
    int color, key;
  } members[parent->size];
  members[parent->rank].color = color;
  members[parent->rank].key = key;
  TRY(exchange(parent, (char *)members, sizeof *members));
  int rank = 0, size = 0, first = -1;
  for (int other = 0; other < parent->size; other++) {
    if (members[other].color != color) continue;
    size++;
    rank += members[other].key < key || (members[other].key == key && other < parent->rank);
    if (first < 0) first = other;
  }
  Id ids[parent->size];
  memset(ids, 0, sizeof ids);
  if (color != NO_COLOR && first == parent->rank) TRY(ncclGetUniqueId(&ids[first]));
  TRY(exchange(parent, (char *)ids, sizeof *ids));
  *result = NULL;
  return color == NO_COLOR ? SUCCESS : ncclCommInitRank(result, size, ids[first], rank);
}

// Torch's watchdog may abort while another thread waits, so this wakes that thread and frees nothing.
API int ncclCommDestroy(Communicator *c) {
  for (int peer = 0; c && c->sockets && peer < c->size; peer++) shutdown(c->sockets[peer], SHUT_RDWR);
  return SUCCESS;
}
ALIASES(ncclCommDestroy, ncclCommAbort);

API int ncclCommCount(const Communicator *c, int *size) {
  *size = c->size;
  return SUCCESS;
}

API int ncclCommUserRank(const Communicator *c, int *rank) {
  *rank = c->rank;
  return SUCCESS;
}

API int ncclCommGetAsyncError(const Communicator *c, int *error) {
  *error = SUCCESS;
  return SUCCESS;
}

API int ncclRedOpCreatePreMulSum(int *reduction) {
  *reduction = 0;
  return SUCCESS;
}
