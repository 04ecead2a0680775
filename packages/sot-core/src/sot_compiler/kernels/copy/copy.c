/* Copies between layouts. The last two axes form a plane, which is transposed if that is what it
 * takes for both sides to be read and written in whole vectors. Only bits are moved, so it serves
 * every dtype of the size of `real`.
 */
#include "real.h"

enum { BLOCK = 2 * LINE }; /* A block this wide uses each cache line before it is evicted. */

typedef struct {
    const sot_copy *copy;
    int64_t blocks; /* Along the rows of each plane. */
} copying;

static void copy_blocks(void *context, int64_t begin, int64_t end) {
    const copying *job = context;
    const sot_copy *c = job->copy;
    const __auto_type rows = c->axes[c->rank - 2];
    const __auto_type columns = c->axes[c->rank - 1];
    for (int64_t task = begin; task < end; task++) {
        int64_t block = task % job->blocks, top = block * BLOCK, rest = task / job->blocks;
        int64_t height = block == job->blocks - 1 ? rows.size - top : BLOCK;
        real *out = (real *)c->out + top * rows.out;
        const real *in = (const real *)c->in + top * rows.in;
        for (int axis = c->rank - 3; axis >= 0; rest /= c->axes[axis--].size) {
            out += rest % c->axes[axis].size * c->axes[axis].out;
            in += rest % c->axes[axis].size * c->axes[axis].in;
        }
        if (columns.out == 1 && columns.in == 1) {
            for (int64_t i = 0; i < height; i++)
                copy_run(out + i * rows.out, in + i * rows.in, columns.size);
        } else if (columns.out == 1 && rows.in == 1) {
            transpose_matrix(out, rows.out, in, columns.in, columns.size, height);
        } else {
            for (int64_t i = 0; i < height; i++)
                for (int64_t j = 0; j < columns.size; j++)
                    __builtin_memcpy(out + i * rows.out + j * columns.out,
                                     in + i * rows.in + j * columns.in, sizeof(real));
        }
    }
}

SOT_EXPORT int sot_entry(const sot_copy *c) {
    int64_t size = 1, planes = 1;
    for (int axis = 0; axis < c->rank; axis++) size *= c->axes[axis].size;
    for (int axis = 0; axis < c->rank - 2; axis++) planes *= c->axes[axis].size;
    copying job = {c, max(c->axes[c->rank - 2].size / BLOCK, 1)};
    if (size) sot_parallel(planes * job.blocks, size / 2, copy_blocks, &job);
    return 0;
}
