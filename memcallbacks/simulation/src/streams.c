// Streams, events and graph capture.
//
// Only torch.cuda._sleep keeps a stream busy. Waiting for one takes no time: the device's clock jumps ahead.
#include <stdlib.h>
#include <time.h>

#include "simulation.h"

// A stream and an event are both a point in a stream's work.
struct Stream {
  _Atomic int64_t done_at;
  _Atomic uint64_t capture;  // the last one that it was part of
};
typedef Stream Event;

static Stream default_stream, all_streams;
static _Atomic int64_t time_skipped;
static _Atomic uint64_t captures_begun, open_capture;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec + time_skipped;
}

static int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

// The handles 0, 1 and 2 name the default stream.
static Stream *resolve(Stream *stream) { return (uintptr_t)stream > 2 ? stream : &default_stream; }

static bool is_capturing(Stream *stream) { return open_capture && resolve(stream)->capture == open_capture; }

void keep_busy(Stream *stream, int64_t nanoseconds) {
  stream = resolve(stream);
  stream->done_at = later(stream->done_at, now()) + nanoseconds;
  all_streams.done_at = later(all_streams.done_at, stream->done_at);
}

API int cudaStreamCreate(Stream **stream) {
  TRY(use_context());
  *stream = calloc(1, sizeof **stream);
  return SUCCESS;
}
ALIASES(cudaStreamCreate, cudaStreamCreateWithFlags, cudaStreamCreateWithPriority, cudaEventCreate,
        cudaEventCreateWithFlags);

API int cudaStreamDestroy(Stream *stream) {
  free(stream);
  return SUCCESS;
}
ALIASES(cudaStreamDestroy, cudaEventDestroy);

API int cudaStreamQuery(Stream *stream) { return resolve(stream)->done_at > now() ? NOT_READY : SUCCESS; }
ALIASES(cudaStreamQuery, cudaEventQuery);

API int cudaStreamSynchronize(Stream *stream) {
  time_skipped += later(resolve(stream)->done_at - now(), 0);
  return use_context();
}
ALIASES(cudaStreamSynchronize, cudaEventSynchronize);

API int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(&all_streams); }

API int cudaEventRecord(Event *event, Stream *stream) {
  event->done_at = later(resolve(stream)->done_at, now());
  event->capture = resolve(stream)->capture;
  return SUCCESS;
}
ALIASES(cudaEventRecord, cudaEventRecordWithFlags);

API int cudaStreamWaitEvent(Stream *stream, Event *event) {
  stream = resolve(stream);
  stream->done_at = later(stream->done_at, event->done_at);
  if (is_capturing(event)) stream->capture = event->capture;
  return SUCCESS;
}

API int cudaEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  *milliseconds = (end->done_at - start->done_at) / 1e6;
  return SUCCESS;
}

API int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return SUCCESS;
}

API int cudaStreamGetPriority(Stream *stream, int *priority) {
  *priority = 0;
  return SUCCESS;
}

API int cudaLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
  function(argument);
  return SUCCESS;
}

API int cudaStreamAddCallback(Stream *stream, void (*function)(Stream *, int, void *), void *argument) {
  function(stream, SUCCESS, argument);
  return SUCCESS;
}

// Graphs. Torch captures one at a time, and its allocator needs only to know which streams take part.

API int cudaStreamBeginCapture(Stream *stream) {
  resolve(stream)->capture = open_capture = ++captures_begun;
  return SUCCESS;
}

API int cudaStreamEndCapture(Stream *stream, void **graph) {
  open_capture = 0;
  return make_handle(graph);
}

API int cudaStreamIsCapturing(Stream *stream, int *status) {
  *status = is_capturing(stream);
  return SUCCESS;
}
ALIASES(cudaStreamIsCapturing, cuStreamIsCapturing);

API int cudaStreamGetCaptureInfo(Stream *stream, int *status, uint64_t *id, void **graph, void **nodes,
                                 void **edges, size_t *node_count) {
  if (id) *id = open_capture;
  if (graph) *graph = &all_streams;  // any address will do
  if (nodes) *nodes = NULL;
  if (edges) *edges = NULL;
  if (node_count) *node_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

API int cudaStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *id, void **graph, void **nodes,
                                    size_t *node_count) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, NULL, node_count);
}

// One node, since torch warns of an empty graph.
API int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) {
  if (nodes && *count) *nodes = graph;
  *count = 1;
  return SUCCESS;
}

API int cudaDeviceGetGraphMemAttribute(int ordinal, int attribute, uint64_t *bytes) {
  *bytes = 0;
  return SUCCESS;
}
