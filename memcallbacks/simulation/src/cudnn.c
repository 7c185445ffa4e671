// cuDNN's convolutions, attention, batch norm and CTC loss. Only the real library on a real card knows their
// workspaces, so they take none.
#include "simulation.h"

// The graph interface serves convolutions and attention. Every graph has one engine, with no knobs or notes.

enum {
  HEURISTIC_RESULTS = 202,
  CONFIG_ENGINE = 300,
  CONFIG_KNOB_CHOICES = 302,
  CONFIG_WORKSPACE_SIZE = 303,
  CONFIG_SHARED_MEMORY = 304,
  PLAN_CONFIG = 401,
  PLAN_WORKSPACE_SIZE = 402,
  GRAPH_ENGINE_COUNT = 802,
  ENGINE_INDEX = 1301,
  ENGINE_KNOBS = 1302,
  ENGINE_NUMERICAL_NOTES = 1303,
  ENGINE_BEHAVIOR_NOTES = 1305,
};

API int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *count,
                                 int64_t *value) {
  int64_t found = 1;
  if (name == PLAN_WORKSPACE_SIZE) doubt(NO_WORKSPACE);
  switch (name) {
    case HEURISTIC_RESULTS:
    case CONFIG_ENGINE:
    case PLAN_CONFIG: break;  // the caller made the descriptor, and there is nothing to put in it
    case CONFIG_KNOB_CHOICES:
    case ENGINE_KNOBS:
    case ENGINE_NUMERICAL_NOTES:
    case ENGINE_BEHAVIOR_NOTES: found = 0; break;
    case CONFIG_WORKSPACE_SIZE:
    case PLAN_WORKSPACE_SIZE:
    case ENGINE_INDEX:
    case GRAPH_ENGINE_COUNT:
      if (value) *value = name == GRAPH_ENGINE_COUNT;
      break;
    case CONFIG_SHARED_MEMORY:
      if (value) *(int32_t *)value = 0;
      break;
    default: return refuse("this use of cudnnBackendGetAttribute", CUDNN_NOT_SUPPORTED);
  }
  if (count) *count = found;
  return SUCCESS;
}

API int cudnnGetStream(void *handle, Stream **stream) {
  *stream = NULL;
  return SUCCESS;
}

static int none(size_t *size) {
  doubt(NO_WORKSPACE);
  *size = 0;
  return SUCCESS;
}

API int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *handle, int mode, int ops, void *x,
                                                                 void *z, void *y, void *scale,
                                                                 void *activation, size_t *size) {
  return none(size);
}

API int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *handle, int mode, int ops, void *x, void *y,
                                                          void *dy, void *dz, void *dx, void *scale,
                                                          void *activation, size_t *size) {
  return none(size);
}

API int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *handle, int mode, int ops,
                                                             void *activation, void *x, size_t *size) {
  return none(size);
}

API int cudnnGetCTCLossWorkspaceSize(void *handle, void *probabilities, void *gradients, void *labels,
                                     void *label_lengths, void *input_lengths, int algorithm, void *loss,
                                     size_t *size) {
  return none(size);
}

API int cudnnGetCTCLossWorkspaceSize_v8(void *handle, int algorithm, void *loss, void *probabilities,
                                        void *gradients, size_t *size) {
  return none(size);
}
