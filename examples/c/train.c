/* Trains a small network on XOR, saves it, loads it again, and runs it on a queue into the caller's memory.
 */
#include <plait.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT(list) (sizeof(list) / sizeof((list)[0]))
#define TRY(call) check((plait_set_site(__FILE__, __LINE__), (call)))

static void check(plait_status status) {
  if (status == PLAIT_OK) return;
  fprintf(stderr, "%s\n", plait_last_error());
  exit(1);
}

/* Handles may be released in any order, so one list for all of them is enough. */
static void* kept[64];
static size_t kept_count;

static void* keep(void* handle) {
  if (kept_count == COUNT(kept)) abort();
  return kept[kept_count++] = handle;
}

static plait_tensor* apply(const char* operation, plait_tensor* a, plait_tensor* b) {
  plait_tensor* operands[] = {a, b};
  plait_tensor* result;
  TRY(plait_apply(operation, operands, b ? 2 : 1, NULL, 0, &result));
  return keep(result);
}

static plait_tensor* input(plait_graph* graph, const char* name, int64_t width) {
  const plait_dim shape[] = {{-1, "batch"}, {width, NULL}};
  plait_tensor* tensor;
  TRY(plait_graph_input(graph, name, PLAIT_F32, shape, COUNT(shape), &tensor));
  return keep(tensor);
}

static plait_tensor* parameter(plait_graph* graph, const char* name, int64_t rows, int64_t columns) {
  const int64_t shape[] = {rows, columns};
  plait_array* initial;
  void* data;
  TRY(plait_array_create(PLAIT_F32, shape, COUNT(shape), NULL, 0, NULL, 0, &initial));
  TRY(plait_array_data(keep(initial), &data));
  for (int64_t i = 0; i < rows * columns; ++i) ((float*)data)[i] = (float)(i * 7 % 11 - 5) / 5;

  plait_tensor* variable;
  TRY(plait_graph_variable(graph, name, initial, NULL, 0, &variable));
  return keep(variable);
}

/* Four rows, with no copy. */
static plait_array* wrap(float* data, int64_t columns) {
  const int64_t shape[] = {4, columns};
  plait_array* array;
  TRY(plait_array_wrap(PLAIT_F32, shape, COUNT(shape), data, NULL, NULL, NULL, 0, &array));
  return keep(array);
}

static float points[] = {0, 0, 0, 1, 1, 0, 1, 1};
static float labels[] = {0, 1, 1, 0};

static void train_and_save(const char* device, const char* path) {
  plait_graph* graph;
  TRY(plait_graph_create(NULL, 0, &graph));
  keep(graph);
  plait_tensor* hidden = apply("matmul", input(graph, "points", 2), parameter(graph, "first", 2, 8));
  hidden = apply("tanh", apply("add", hidden, parameter(graph, "bias", 1, 8)), NULL);
  plait_tensor* logits = apply("matmul", hidden, parameter(graph, "second", 8, 1));
  plait_tensor* loss = apply("mean", apply("sigmoid_cross_entropy", logits, input(graph, "labels", 1)), NULL);

  const plait_option rate[] = {PLAIT_REAL("learning_rate", 0.05)};
  plait_optimizer* adam;
  plait_tensors* updates;
  TRY(plait_optimizer_create("adam", rate, COUNT(rate), &adam));
  TRY(plait_optimizer_minimize(keep(adam), loss, NULL, 0, &updates));
  keep(updates);

  const plait_option options[] = {
      PLAIT_HANDLES("updates", plait_tensors_data(updates), plait_tensors_size(updates)),
      PLAIT_TEXT("device", device)};
  const plait_option feeds[] = {PLAIT_HANDLE("points", wrap(points, 2)),
                                PLAIT_HANDLE("labels", wrap(labels, 1))};
  plait_executable* train;
  TRY(plait_compile(&loss, 1, options, COUNT(options), &train));
  keep(train);
  for (int step = 0; step < 300; ++step) TRY(plait_executable_run(train, feeds, COUNT(feeds), NULL, 0, NULL));

  plait_tensor* probabilities = apply("sigmoid", logits, NULL);
  plait_executable* predict;
  TRY(plait_compile(&probabilities, 1, NULL, 0, &predict));
  const plait_option entry_points[] = {PLAIT_HANDLE("main", keep(predict))};
  TRY(plait_save(path, entry_points, COUNT(entry_points)));
}

static void load_and_predict(const char* device, const char* path, float* answers) {
  const plait_option options[] = {PLAIT_TEXT("device", device)};
  plait_executable* predict;
  plait_queue* queue;
  plait_command_buffer* buffer;
  TRY(plait_load(path, options, COUNT(options), &predict));
  TRY(plait_queue_create(&queue));
  TRY(plait_command_buffer_create(keep(queue), &buffer));

  const plait_option feeds[] = {PLAIT_HANDLE("points", wrap(points, 2))};
  const plait_option outputs[] = {PLAIT_HANDLE("outputs", wrap(answers, 1))};
  TRY(plait_command_buffer_run(keep(buffer), keep(predict), feeds, COUNT(feeds), outputs, COUNT(outputs),
                               NULL));
  TRY(plait_command_buffer_commit(buffer));
  TRY(plait_command_buffer_wait(buffer, PLAIT_FOREVER));
}

int main(int argc, char** argv) {
  const char* device = argc > 1 ? argv[1] : "cpu";
  float answers[4];
  train_and_save(device, "xor.plait");
  load_and_predict(device, "xor.plait", answers);
  while (kept_count > 0) plait_release(kept[--kept_count]);

  int is_right = 1;
  for (int i = 0; i < 4; ++i) {
    printf("%g xor %g is %.3f\n", points[2 * i], points[2 * i + 1], answers[i]);
    is_right &= answers[i] > labels[i] - 0.05f && answers[i] < labels[i] + 0.05f;
  }
  return is_right ? 0 : 1;
}
