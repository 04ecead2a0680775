/* Connects generated code to the executor. It comes after executable.h and loops.h. */

/* Defines a step, whose body returns non-zero if it failed. */
#define STEP(name)                                                                               \
    SOT_INLINE int name##_body(void *const *p, const sot_number *n, int64_t begin, int64_t end); \
    SOT_EXPORT void name(void *context, int64_t begin, int64_t end) {                            \
        sot_arguments *given = context;                                                          \
        if (name##_body(given->pointers, given->numbers, begin, end))                            \
            __atomic_store_n(&given->failed, 1, __ATOMIC_RELAXED);                               \
    }                                                                                            \
    SOT_INLINE int name##_body(void *const *p, const sot_number *n, int64_t begin, int64_t end)

SOT_EXPORT void sot_run_in_parallel(int64_t count, int64_t cycles, sot_function *step, void *context) {
    sot_parallel(count, cycles, step, context);
}

SOT_EXPORT void sot_finish(void) { sot_runtime->trim(); }
