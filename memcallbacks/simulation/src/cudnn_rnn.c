// cuDNN's recurrent networks. Torch asks it where each weight lies in one flat buffer, and how much memory
// forward keeps for backward.
#include <stdlib.h>

#include "simulation.h"

enum { RELU, TANH, LSTM, GRU };
enum { FLOAT, DOUBLE };  // the other types that an RNN takes have two bytes

typedef struct {
  int cell, type;
  size_t directions, layers, inputs, hidden;
  size_t outputs;  // fewer than `hidden` if an LSTM projects them
} Rnn;

typedef union {
  Rnn rnn;
  size_t tokens;  // of a batch of sequences
  struct {
    int type, rows, columns;
  } tensor;
} Descriptor;

API int cudnnCreateRNNDescriptor(Descriptor **descriptor) {
  *descriptor = calloc(1, sizeof **descriptor);
  return SUCCESS;
}
ALIASES(cudnnCreateRNNDescriptor, cudnnCreateRNNDataDescriptor, cudnnCreateTensorDescriptor);

API int cudnnDestroyRNNDescriptor(Descriptor *descriptor) {
  free(descriptor);
  return SUCCESS;
}
ALIASES(cudnnDestroyRNNDescriptor, cudnnDestroyRNNDataDescriptor, cudnnDestroyTensorDescriptor);

// Torch always asks for both biases, even for a layer that has none.
API int cudnnSetRNNDescriptor_v8(Rnn *rnn, int algorithm, int cell, int biases, int is_bidirectional,
                                 int input_mode, int type, int precision, int math, int inputs, int hidden,
                                 int outputs, int layers) {
  *rnn = (Rnn){cell, type, 1 + is_bidirectional, layers, inputs, hidden, outputs ? outputs : hidden};
  return SUCCESS;
}

API int cudnnSetRNNDataDescriptor(Descriptor *data, int type, int layout, int longest, int batch, int width,
                                  const int *lengths) {
  data->tokens = 0;
  for (int sequence = 0; sequence < batch; sequence++) data->tokens += lengths[sequence];
  return SUCCESS;
}

API int cudnnGetTensorNdDescriptor(const Descriptor *descriptor, int wanted, int *type, int *rank, int *sizes,
                                   int *strides) {
  int rows = descriptor->tensor.rows, columns = descriptor->tensor.columns;
  const int all_sizes[] = {1, rows, columns}, all_strides[] = {rows * columns, columns, 1};
  *type = descriptor->tensor.type;
  *rank = 3;
  for (int axis = 0; axis < *rank && axis < wanted; axis++) {
    sizes[axis] = all_sizes[axis];
    strides[axis] = all_strides[axis];
  }
  return SUCCESS;
}

static size_t item_size(const Rnn *rnn) { return rnn->type == DOUBLE ? 8 : rnn->type == FLOAT ? 4 : 2; }
static size_t gates(const Rnn *rnn) { return rnn->cell == LSTM ? 4 : rnn->cell == GRU ? 3 : 1; }

// Each direction counts as a layer here. A layer has a matrix for each gate's input, then one for each
// gate's state, and then perhaps the projection. All layers' biases follow all the matrices.

typedef struct {
  size_t rows, columns;
} Shape;

static size_t matrices_per_layer(const Rnn *rnn) { return 2 * gates(rnn) + (rnn->outputs != rnn->hidden); }

static Shape matrix_shape(const Rnn *rnn, size_t layer, size_t matrix) {
  if (matrix == 2 * gates(rnn)) return (Shape){rnn->outputs, rnn->hidden};
  if (matrix >= gates(rnn)) return (Shape){rnn->hidden, rnn->outputs};
  return (Shape){rnn->hidden, layer < rnn->directions ? rnn->inputs : rnn->directions * rnn->outputs};
}

static size_t matrix_offset(const Rnn *rnn, size_t layer, size_t matrix) {
  size_t items = 0, per_layer = matrices_per_layer(rnn);
  for (size_t earlier = 0; earlier < layer * per_layer + matrix; earlier++) {
    Shape shape = matrix_shape(rnn, earlier / per_layer, earlier % per_layer);
    items += shape.rows * shape.columns;
  }
  return items * item_size(rnn);
}

static size_t bias_offset(const Rnn *rnn, size_t layer, size_t bias) {
  size_t earlier = layer * 2 * gates(rnn) + bias;
  return matrix_offset(rnn, rnn->layers * rnn->directions, 0) + earlier * rnn->hidden * item_size(rnn);
}

API int cudnnGetRNNWeightSpaceSize(void *handle, const Rnn *rnn, size_t *size) {
  *size = bias_offset(rnn, rnn->layers * rnn->directions, 0);
  return SUCCESS;
}

static void describe(Descriptor *descriptor, const Rnn *rnn, Shape shape) {
  if (descriptor) *descriptor = (Descriptor){.tensor = {rnn->type, shape.rows, shape.columns}};
}

API int cudnnGetRNNWeightParams(void *handle, const Rnn *rnn, int layer, size_t size, char *weights,
                                int number, Descriptor *matrix, void **matrix_address, Descriptor *bias,
                                void **bias_address) {
  describe(matrix, rnn, matrix_shape(rnn, layer, number));
  describe(bias, rnn, (Shape){rnn->hidden, 1});
  if (matrix_address) *matrix_address = weights + matrix_offset(rnn, layer, number);
  if (bias_address) *bias_address = weights + bias_offset(rnn, layer, number);
  return SUCCESS;
}

// The reserve is an estimate: backward needs each token's gates and one state, in every layer.
API int cudnnGetRNNTempSpaceSizes(void *handle, const Rnn *rnn, int is_training, const Descriptor *data,
                                  size_t *workspace, size_t *reserve) {
  size_t per_token = rnn->layers * rnn->directions * (gates(rnn) + 1) * rnn->hidden * item_size(rnn);
  doubt(NO_WORKSPACE);
  *workspace = 0;
  if (reserve) *reserve = is_training ? data->tokens * per_token : 0;
  return SUCCESS;
}

// Torch refuses a state of no bytes.
API int cudnnDropoutGetStatesSize(void *handle, size_t *size) {
  *size = 1;
  return SUCCESS;
}
