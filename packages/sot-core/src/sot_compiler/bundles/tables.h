/* How linking.py describes a model to model.c. */

/* A size is fixed unless it is negative. Then it is free size number `~size`. */
typedef struct {
    const int64_t *program;
    const int64_t *sizes;    /* Of all inputs, one after another. */
    int64_t free_sizes;      /* The first of them are the program's parameters. */
    const int64_t *least;    /* The least value of each. */
    const int64_t *operands; /* A weight's offset in the file, or `~input`. */
} variant;

typedef struct {
    const char *name, *shape;
    int dtype, rank;
} input;

/* An instruction set, as a bit that cpuid gives, and the registers that the system has to save. */
typedef struct {
    unsigned leaf, subleaf, word, bit, state;
} feature;

typedef struct {
    const char *name;
    const feature *features;      /* Up to one whose leaf is 0. */
    const sot_code *const *codes; /* For each variant. */
} target;

typedef struct {
    const char *name;
    int bytes;
} dtype;

#define COUNT(array) ((int)(sizeof array / sizeof *array))
