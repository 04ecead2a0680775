/* The arena of a call, the blocks that carry values to a backward pass, and frozen constants.
 *
 * The first two are reused, because the kernel would otherwise clear their pages on every step.
 */
#include "extension.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20, SMALLEST_SPARE = 64 << 10, MOST_SPARES = 256 };

static Memory spare_scratch, spare_blocks[MOST_SPARES];
static int spare_count;

/* Spare memory is given up after so many calls in a row that have needed a small part of it. */
enum { PATIENCE = 256, WORTH_FREEING = 8 << 20 };
static int scratch_idle, blocks_idle;

static void prefer_huge_pages(char *data, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(data, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

static Memory allocate(int64_t bytes) {
    Memory memory = {NULL, bytes ? bytes : 1};
    if (posix_memalign((void **)&memory.data, bytes < HUGE_PAGE ? ALIGNMENT : HUGE_PAGE, memory.bytes))
        return (Memory){NULL, 0};
    prefer_huge_pages(memory.data, bytes);
    return memory;
}

/* Each call reads all frozen weights, which is quicker from huge pages. Most are smaller than one,
 * so they are cut side by side from a larger mapping. Each is still unmapped by itself. */
enum { SMALLEST_CUT = 64 << 10, MAPPING = 64 << 20 };

static Memory cut_lasting(int64_t bytes) {
    static Memory rest;
    if (bytes < SMALLEST_CUT) return allocate(bytes);
    const int64_t page = sysconf(_SC_PAGESIZE);
    bytes = (bytes + page - 1) / page * page;
    if (rest.bytes < bytes) {
        char *fresh = mmap(NULL, bytes + MAPPING, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (fresh == MAP_FAILED) return (Memory){NULL, 0};
        if (rest.bytes) munmap(rest.data, rest.bytes);
        rest = (Memory){fresh, bytes + MAPPING};
        prefer_huge_pages(rest.data, rest.bytes);
    }
    const Memory cut = {rest.data, bytes};
    rest.data += bytes, rest.bytes -= bytes;
    return cut;
}

static void free_spare_blocks(void) {
    while (spare_count) free(spare_blocks[--spare_count].data);
}

static void free_idle_blocks(void) {
    int kept = 0;
    for (int i = 0; i < spare_count; i++) {
        if (spare_blocks[i].bytes < WORTH_FREEING) spare_blocks[kept++] = spare_blocks[i];
        else free(spare_blocks[i].data);
    }
    spare_count = kept, blocks_idle = 0;
}

Memory take_scratch(int64_t bytes) {
    if (++blocks_idle > PATIENCE) free_idle_blocks();
    Memory memory = spare_scratch;
    spare_scratch = (Memory){NULL, 0};
    scratch_idle = memory.bytes >= WORTH_FREEING && memory.bytes / 4 > bytes ? scratch_idle + 1 : 0;
    if (memory.data && memory.bytes >= bytes && scratch_idle <= PATIENCE) return memory;
    free(memory.data);
    return allocate(bytes);
}

void return_scratch(Memory memory) {
    free(spare_scratch.data); /* Another thread's, if two calls overlapped. */
    spare_scratch = memory;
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
    if (bytes >= WORTH_FREEING / 2) blocks_idle = 0;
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

PyObject *block_new(int64_t bytes, bool is_recycled) {
    Block *block = PyObject_New(Block, &BlockType);
    if (!block) return NULL;
    block->is_recycled = is_recycled;
    if ((block->memory = is_recycled ? take_block(bytes) : cut_lasting(bytes)).data) return (PyObject *)block;
    Py_DECREF(block);
    return PyErr_NoMemory();
}

static void block_dealloc(PyObject *self) {
    Memory memory = ((Block *)self)->memory;
    const bool is_recycled = ((Block *)self)->is_recycled;
    if (!is_recycled && memory.bytes >= SMALLEST_CUT)
        munmap(memory.data, memory.bytes);
    else if (is_recycled && memory.bytes >= SMALLEST_SPARE && spare_count < MOST_SPARES)
        spare_blocks[spare_count++] = memory;
    else
        free(memory.data);
    PyObject_Free(self);
}

PyTypeObject BlockType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_core.backends.bridge._call.Block",
    .tp_doc = "What a forward pass saved for its backward pass, or a frozen constant.",
    .tp_basicsize = sizeof(Block),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = block_dealloc,
};
