/* A compiled model. Link with model.so, or dlopen it. It needs only the C library.
 *
 *     sot_model *model = sot_load("the/bundle");
 *     sot_output_sizes(model, inputs, outputs);    then give each output its `data`
 *     sot_run(model, inputs, outputs);
 *     sot_free(model);
 *
 * Where an output's size comes from data, as a detector's does, the model allocates the outputs:
 *
 *     sot_run_allocating(model, inputs, outputs);
 *     sot_free_outputs(outputs);
 *
 * Any number of threads may run one model at once.
 */
#ifndef SOT_MODEL_H
#define SOT_MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* THIS MODEL */

enum { SOT_TENSOR_RANK = 16 };

/* A dense tensor, with the last axis innermost. */
typedef struct {
    int32_t dtype, rank;
    int64_t sizes[SOT_TENSOR_RANK];
    void *data;
} sot_tensor;

typedef struct sot_model sot_model;

enum sot_result {
    SOT_OK,
    SOT_WRONG_DTYPE,
    SOT_WRONG_SHAPE,
    SOT_OUT_OF_RANGE, /* An index was, or an integer was divided by zero. */
    SOT_NO_MEMORY,
    SOT_TOO_MANY_ROUNDS
};

/* Maps the folder's weights, and chooses the code for this processor. NULL if it cannot. */
#define sot_load(folder) sot_load_format(folder, SOT_BUNDLE_FORMAT)
sot_model *sot_load_format(const char *folder, int format);
void sot_free(sot_model *model);

/* Sets each output's dtype, rank and sizes, for inputs of these sizes. No `data` is touched.
 * A size that comes from data is -1, and then so are the bytes. */
int sot_output_sizes(const sot_model *model, const sot_tensor *inputs, sot_tensor *outputs);
int64_t sot_tensor_bytes(const sot_tensor *tensor);

/* The outputs must be as sot_output_sizes left them, with memory that overlaps nothing else.
 * It refuses a model that has a size from data. An empty tensor needs no `data`. */
int sot_run(sot_model *model, const sot_tensor *inputs, const sot_tensor *outputs);

/* For any model. It fills in the outputs, whose `data` stay NULL if it fails. */
int sot_run_allocating(sot_model *model, const sot_tensor *inputs, sot_tensor *outputs);
void sot_free_outputs(sot_tensor *outputs);

/* A call fails once its `while` loops have taken so many rounds in all. At first it is 0: no limit. */
void sot_set_max_rounds(sot_model *model, int64_t rounds);

/* The threads of one call: 1 at first, and 0 for one on each core. It holds for this model.so. */
void sot_set_threads(sot_model *model, int count);

/* The processor level that was chosen, such as "x86-64-v3". */
const char *sot_target(const sot_model *model);

/* Why this thread's last call failed. */
const char *sot_error(void);

#ifdef __cplusplus
}
#endif

#endif
