/* The functions of model.h. Before this come executor.c, tables.h and the model's own tables. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20, SPARE_ARENAS = 16, PATIENCE = 256 };

/* The memory follows, after ALIGNMENT bytes. */
typedef struct {
    int64_t bytes, idle_calls;
} arena;

struct sot_model {
    char *weights;
    const target *target;
    int64_t max_rounds;
    arena *spares[SPARE_ARENAS]; /* Kept, or the kernel would clear their pages in every call. */
};

extern sot_services sot_threads_entry;
static _Thread_local char message[512];

__attribute__((format(printf, 2, 3))) static int fail(int result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return result;
}

SOT_EXPORT const char *sot_error(void) { return message; }

static char *map_weights(const char *folder) {
    int parent = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int file = parent < 0 ? -1 : openat(parent, "weights.safetensors", O_RDONLY | O_CLOEXEC);
    struct stat status;
    char *weights = MAP_FAILED;
    if (file < 0 || fstat(file, &status))
        fail(0, "the weights in %s cannot be read: %s", folder, strerror(errno));
    else if (status.st_size != WEIGHTS_BYTES)
        fail(0, "the weights in %s have %lld bytes, not %lld: they are truncated, or another model's",
             folder, (long long)status.st_size, (long long)WEIGHTS_BYTES);
    else if ((weights = mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_SHARED, file, 0)) == MAP_FAILED)
        fail(0, "the weights in %s cannot be mapped: %s", folder, strerror(errno));
    if (parent >= 0) close(parent);
    if (file >= 0) close(file);
    if (weights == MAP_FAILED) return NULL;
    if (!memcmp(weights, weights_header, sizeof weights_header - 1)) return weights;
    fail(0, "the weights in %s are another model's, or of another format", folder);
    munmap(weights, WEIGHTS_BYTES);
    return NULL;
}

/* Not by __builtin_cpu_supports, which before gcc 13 finds nothing on Hygon's and Zhaoxin's. */
static bool is_supported(const target *level) {
#ifdef __x86_64__
    enum { SAVES_STATE = 1 << 27 };
    unsigned words[4], state = 0, unused;
    __cpuid(1, words[0], words[1], words[2], words[3]);
    if (words[2] & SAVES_STATE) __asm__("xgetbv" : "=a"(state), "=d"(unused) : "c"(0));
    for (const feature *each = level->features; each->leaf; each++)
        if (!__get_cpuid_count(each->leaf, each->subleaf, words, words + 1, words + 2, words + 3) ||
            !(words[each->word] >> each->bit & 1) || (state & each->state) != each->state)
            return false;
#endif
    return true;
}

SOT_EXPORT sot_model *sot_load_format(const char *folder, int format) {
    if (format != SOT_BUNDLE_FORMAT)
        return fail(0, "model.so has format %d, but its caller expects %d", SOT_BUNDLE_FORMAT, format), NULL;
    const target *chosen = targets;
    while (chosen < targets + COUNT(targets) && !is_supported(chosen)) chosen++;
    if (chosen == targets + COUNT(targets))
        return fail(0, "this processor is not supported: the model needs %s", chosen[-1].name), NULL;
    sot_model *model = calloc(1, sizeof *model);
    if (!model) return fail(0, "out of memory"), NULL;
    if (!(model->weights = map_weights(folder ? folder : ""))) return free(model), NULL;
    model->target = chosen;
    return model;
}

__attribute__((constructor)) static void link_threads(void) { sot_runtime = &sot_threads_entry; }

SOT_EXPORT void sot_free(sot_model *model) {
    if (!model) return;
    for (int i = 0; i < SPARE_ARENAS; i++) free(model->spares[i]);
    munmap(model->weights, WEIGHTS_BYTES);
    free(model);
}

SOT_EXPORT void sot_set_threads(sot_model *model, int count) { sot_runtime->set_threads(count); }

SOT_EXPORT void sot_set_max_rounds(sot_model *model, int64_t rounds) {
    __atomic_store_n(&model->max_rounds, rounds, __ATOMIC_RELAXED);
}

SOT_EXPORT const char *sot_target(const sot_model *model) { return model->target->name; }

SOT_EXPORT int64_t sot_tensor_bytes(const sot_tensor *tensor) {
    int64_t bytes = tensor->dtype >= 0 && tensor->dtype < COUNT(dtypes) ? dtypes[tensor->dtype].bytes : 0;
    for (int axis = 0; axis < tensor->rank && axis < SOT_TENSOR_RANK; axis++)
        if (tensor->sizes[axis] < 0 || __builtin_mul_overflow(bytes, tensor->sizes[axis], &bytes)) return -1;
    return bytes;
}

/* A variant, with its registers for one call. */
typedef struct {
    const variant *variant;
    const sot_program *program;
    sot_number *registers, *room;
} binding;

static bool read_sizes(const variant *variant, const sot_tensor *given, sot_number *free_sizes) {
    const int64_t *wanted = variant->sizes;
    for (int i = 0; i < SOT_INPUTS; i++)
        for (int axis = 0; axis < given[i].rank; axis++, wanted++) {
            int64_t size = given[i].sizes[axis], *known = *wanted >= 0 ? NULL : &free_sizes[~*wanted].integer;
            if (known ? size < variant->least[~*wanted] || (*known >= 0 && *known != size) : size != *wanted)
                return false;
            if (known) *known = size;
        }
    return true;
}

static int refuse_sizes(const sot_tensor *given) {
    fail(0, "the model does not take inputs of these sizes:");
    for (int i = 0; i < SOT_INPUTS; i++) {
#define APPEND(...) snprintf(message + strlen(message), sizeof message - strlen(message), __VA_ARGS__)
        APPEND("%s %s is [", i ? ";" : "", inputs[i].name);
        for (int axis = 0; axis < given[i].rank; axis++)
            APPEND("%s%lld", axis ? ", " : "", (long long)given[i].sizes[axis]);
        APPEND("], for %s", inputs[i].shape);
    }
    return SOT_WRONG_SHAPE;
}

static int choose(const sot_tensor *given, binding *out) {
    for (int i = 0; i < SOT_INPUTS; i++) {
        if (given[i].dtype != inputs[i].dtype)
            return fail(SOT_WRONG_DTYPE, "%s must have the dtype %s", inputs[i].name, dtypes[inputs[i].dtype].name);
        if (given[i].rank != inputs[i].rank)
            return fail(SOT_WRONG_SHAPE, "%s must have %d axes, not %d", inputs[i].name, inputs[i].rank, given[i].rank);
    }
    for (const variant *each = variants; each < variants + COUNT(variants); each++) {
        sot_number free_sizes[each->free_sizes + 1];
        memset(free_sizes, -1, sizeof free_sizes);
        if (!read_sizes(each, given, free_sizes)) continue;
        const sot_program *program = (const sot_program *)each->program;
        sot_number *room = malloc((sot_register_count(program) + 1) * sizeof *room);
        if (!room) return fail(SOT_NO_MEMORY, "out of memory");
        *out = (binding){each, program, sot_bind(program, free_sizes, room), room};
        if (out->registers) return SOT_OK;
        free(room);
    }
    return refuse_sizes(given);
}

static const sot_operand *first_output(const sot_program *program) {
    const sot_operand *operand = sot_first_operand(program);
    for (int64_t i = 0; i < program->inputs; i++) operand = sot_next_operand(operand);
    return operand;
}

static void describe_outputs(const binding *bound, sot_tensor *outputs, bool has_run) {
    const sot_operand *operand = first_output(bound->program);
    for (int i = 0; i < SOT_OUTPUTS; i++, operand = sot_next_operand(operand)) {
        outputs[i].dtype = operand->dtype, outputs[i].rank = operand->rank;
        for (int axis = 0; axis < operand->rank; axis++) {
            int64_t size = operand->sizes[axis];
            bool is_known = has_run || size < 0 || !formulas_of(bound->program)[size].is_late;
            outputs[i].sizes[axis] = is_known ? bound->registers[size].integer : -1;
        }
    }
}

SOT_EXPORT int sot_output_sizes(const sot_model *model, const sot_tensor *given, sot_tensor *outputs) {
    binding bound;
    int result = choose(given, &bound);
    if (result) return result;
    describe_outputs(&bound, outputs, false);
    free(bound.room);
    return SOT_OK;
}

static arena *take_arena(sot_model *model, int64_t bytes) {
    arena *taken = NULL;
    for (int i = 0; i < SPARE_ARENAS && !taken; i++)
        taken = __atomic_exchange_n(&model->spares[i], NULL, __ATOMIC_ACQUIRE);
    if (taken) taken->idle_calls = taken->bytes / 4 > bytes ? taken->idle_calls + 1 : 0;
    if (taken && taken->bytes >= bytes && taken->idle_calls < PATIENCE) return taken;
    free(taken);
    if (posix_memalign((void **)&taken, bytes < HUGE_PAGE ? ALIGNMENT : HUGE_PAGE, (size_t)bytes + ALIGNMENT)) return NULL;
    if (bytes >= HUGE_PAGE) madvise(taken, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    *taken = (arena){bytes, 0};
    return taken;
}

static void return_arena(sot_model *model, arena *used) {
    for (int i = 0; i < SPARE_ARENAS && used; i++)
        used = __atomic_exchange_n(&model->spares[i], used, __ATOMIC_ACQ_REL);
    free(used);
}

static int explain(enum sot_status status, bool lacked_memory, int64_t max_rounds) {
    switch (status) {
    case SOT_DONE: return SOT_OK;
    case SOT_UNFIT: return fail(SOT_WRONG_SHAPE, "the model does not take a size that it has computed from these inputs");
    case SOT_TOO_LARGE: return fail(SOT_NO_MEMORY, "there is no memory for a size that the model has computed");
    case SOT_TOO_LONG:
        return fail(SOT_TOO_MANY_ROUNDS, "the model's loops have not ended within %lld rounds", (long long)max_rounds);
    default:
        if (lacked_memory) return fail(SOT_NO_MEMORY, "out of memory");
        return fail(SOT_OUT_OF_RANGE, "an index or a value is out of range, or an integer is divided by zero");
    }
}

/* `data` has each output's memory. It receives that of the outputs whose sizes come from data. */
static int execute(sot_model *model, const binding *bound, const sot_tensor *given, void **data) {
    const sot_program *program = bound->program;
    char *bases[sot_base_count(program)], **outputs = bases + 1 + program->inputs;
    int64_t capacities[sot_base_count(program)];
    memset(bases, 0, sizeof bases), memset(capacities, 0, sizeof capacities);
    for (int i = 0; i < SOT_INPUTS; i++)
        if (!given[i].data && sot_tensor_bytes(&given[i])) return fail(SOT_WRONG_SHAPE, "%s has no data", inputs[i].name);
    for (int64_t i = 0; i < program->inputs; i++) {
        int64_t operand = bound->variant->operands[i];
        bases[1 + i] = operand < 0 ? given[~operand].data : model->weights + operand;
    }
    for (int i = 0; i < SOT_OUTPUTS; i++) outputs[i] = data[i];
    arena *scratch = take_arena(model, bound->registers[program->arena].integer);
    if (!scratch) return fail(SOT_NO_MEMORY, "out of memory");
    bases[0] = (char *)scratch + ALIGNMENT;
    const int64_t max_rounds = __atomic_load_n(&model->max_rounds, __ATOMIC_RELAXED);
    sot_frame frame = {bound->registers, bases, capacities, max_rounds > 0 ? max_rounds : INT64_MAX};
    errno = 0;
    enum sot_status status = sot_execute(program, model->target->codes[bound->variant - variants], &frame);
    bool lacked_memory = errno == ENOMEM;
    return_arena(model, scratch);
    for (int i = 0; status == SOT_DONE && i < SOT_OUTPUTS; i++) data[i] = outputs[i], capacities[outputs + i - bases] = 0;
    sot_release(program, &frame);
    return explain(status, lacked_memory, max_rounds);
}

static int take_outputs(const binding *bound, const sot_tensor *outputs, void **data) {
    sot_tensor wanted[SOT_OUTPUTS];
    describe_outputs(bound, wanted, false);
    for (int i = 0; i < SOT_OUTPUTS; i++) {
        int64_t bytes = sot_tensor_bytes(&wanted[i]);
        if (bytes < 0) return fail(SOT_WRONG_SHAPE, "the size of output %d comes from data: call sot_run_allocating", i);
        if ((bytes && !outputs[i].data) || outputs[i].dtype != wanted[i].dtype || outputs[i].rank != wanted[i].rank ||
            memcmp(outputs[i].sizes, wanted[i].sizes, wanted[i].rank * sizeof(int64_t)))
            return fail(SOT_WRONG_SHAPE, "output %d has no data, or not what sot_output_sizes gives", i);
        data[i] = outputs[i].data;
    }
    return SOT_OK;
}

SOT_EXPORT int sot_run(sot_model *model, const sot_tensor *given, const sot_tensor *outputs) {
    binding bound;
    void *data[SOT_OUTPUTS];
    int result = choose(given, &bound);
    if (result) return result;
    if (!(result = take_outputs(&bound, outputs, data))) result = execute(model, &bound, given, data);
    free(bound.room);
    return result;
}

SOT_EXPORT void sot_free_outputs(sot_tensor *outputs) {
    for (int i = 0; i < SOT_OUTPUTS; i++) free(outputs[i].data), outputs[i].data = NULL;
}

SOT_EXPORT int sot_run_allocating(sot_model *model, const sot_tensor *given, sot_tensor *outputs) {
    binding bound;
    void *data[SOT_OUTPUTS] = {0};
    for (int i = 0; i < SOT_OUTPUTS; i++) outputs[i].data = NULL;
    int result = choose(given, &bound);
    if (result) return result;
    describe_outputs(&bound, outputs, false);
    const sot_operand *operand = first_output(bound.program);
    for (int i = 0; i < SOT_OUTPUTS && !result; i++, operand = sot_next_operand(operand)) {
        int64_t bytes = sot_tensor_bytes(&outputs[i]);
        if (operand->use != SOT_LATE && (bytes < 0 || posix_memalign(&data[i], ALIGNMENT, bytes)))
            result = fail(SOT_NO_MEMORY, "out of memory");
    }
    if (!result && !(result = execute(model, &bound, given, data))) describe_outputs(&bound, outputs, true);
    for (int i = 0; i < SOT_OUTPUTS; i++) outputs[i].data = data[i];
    if (result) sot_free_outputs(outputs);
    free(bound.room);
    return result;
}
