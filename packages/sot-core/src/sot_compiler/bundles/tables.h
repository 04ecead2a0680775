/* How linking.py describes a model to model.c. */

/* A size is fixed if it is positive. Otherwise it is free size number `-size`, counting from 0. */
typedef struct {
    const int64_t *program;
    const int64_t *sizes;    /* Of all inputs, one after another. */
    int64_t free_sizes;      /* The first of them are the program's parameters. */
    const int64_t *operands; /* A weight's offset in the file, or `~input`. */
} variant;

typedef struct {
    const char *name, *shape;
    int dtype, rank;
} input;

typedef struct {
    const char *name;
    int (*is_supported)(void);
    const sot_code *const *codes; /* For each variant. */
} target;

typedef struct {
    const char *name;
    int bytes;
} dtype;

#define COUNT(array) ((int)(sizeof array / sizeof *array))
