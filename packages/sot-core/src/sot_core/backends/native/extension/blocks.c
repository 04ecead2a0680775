/* The arena of a call, and the blocks that carry values from a forward pass to its backward pass.
 *
 * Both are reused, because the kernel would otherwise clear each of their pages on every step.
 */
#include "extension.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20, SMALLEST_SPARE = 64 << 10, MOST_SPARES = 256 };

static Memory spare_scratch, spare_blocks[MOST_SPARES];
static int spare_count;

static Memory allocate(int64_t bytes) {
    Memory memory = {NULL, bytes ? bytes : 1};
    if (posix_memalign((void **)&memory.data, bytes < HUGE_PAGE ? ALIGNMENT : HUGE_PAGE, memory.bytes))
        return (Memory){NULL, 0};
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(memory.data, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
    return memory;
}

Memory take_scratch(int64_t bytes) {
    Memory memory = spare_scratch;
    spare_scratch = (Memory){NULL, 0};
    if (memory.data && memory.bytes >= bytes) return memory;
    free(memory.data);
    return allocate(bytes);
}

void return_scratch(Memory memory) {
    free(spare_scratch.data); /* Another thread's, if two calls overlapped. */
    spare_scratch = memory;
}

static void free_spare_blocks(void) {
    while (spare_count) free(spare_blocks[--spare_count].data);
}

void free_spare_memory(void) {
    free_spare_blocks();
    return_scratch((Memory){NULL, 0});
}

/* Gradients are freed and allocated again in every step. glibc hands their pages back to the kernel
 * in between, until the process has once freed a block of about this size. */
void keep_freed_pages(void) {
    void *volatile untouched = malloc(31 << 20);
    free(untouched);
}

static Memory take_block(int64_t bytes) {
    if (bytes < SMALLEST_SPARE) return allocate(bytes);
    Memory *best = NULL;
    for (Memory *each = spare_blocks; each < spare_blocks + spare_count; each++)
        if (each->bytes >= bytes && each->bytes / 2 < bytes && (!best || each->bytes < best->bytes))
            best = each;
    if (!best) {
        free_spare_blocks(); /* So that spares never add to the peak. */
        return allocate(bytes);
    }
    Memory memory = *best;
    *best = spare_blocks[--spare_count];
    return memory;
}

PyObject *block_new(int64_t bytes) {
    Block *block = PyObject_New(Block, &BlockType);
    if (!block || (block->memory = take_block(bytes)).data) return (PyObject *)block;
    Py_DECREF(block);
    return PyErr_NoMemory();
}

static void block_dealloc(PyObject *self) {
    Memory memory = ((Block *)self)->memory;
    if (memory.bytes >= SMALLEST_SPARE && spare_count < MOST_SPARES)
        spare_blocks[spare_count++] = memory;
    else
        free(memory.data);
    PyObject_Free(self);
}

PyTypeObject BlockType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_core.backends.native._call.Block",
    .tp_doc = "What a forward pass saved for its backward pass.",
    .tp_basicsize = sizeof(Block),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = block_dealloc,
};
