/* Makes jemalloc's allocations visible to valgrind, without a special build of kvd. When this library is preloaded,
 * valgrind redirects the jemalloc functions in the executable to these, which call the malloc that it checks.
 * Every function that kvd calls with a block must be here. */
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <valgrind/valgrind.h>

/* An executable has the soname NONE. */
#define REPLACE(name) I_REPLACE_SONAME_FNNAME_ZU(NONE, _rjem_##name)

/* jemalloc's flags: the logarithm of the alignment, and whether to zero the block. */
#define ALIGNMENT_MASK 0x3f
#define ZERO_FLAG 0x40

/* Blocks have jemalloc's sizes, because modules and defragmentation may use a block up to its usable size. */
static size_t round_to_size_class(size_t size) {
    if (size <= 8) return 8;
    if (size > SIZE_MAX / 4) return size;
    size_t step = 16;
    while (8 * step < size) step *= 2;
    return (size + step - 1) / step * step;
}

static void *allocate_with_flags(size_t size, int flags) {
    size = round_to_size_class(size);
    void *pointer = memalign((size_t)1 << (flags & ALIGNMENT_MASK), size);
    return pointer && (flags & ZERO_FLAG) ? memset(pointer, 0, size) : pointer;
}

/* The module heap then has no blocks, so modules' small blocks come from jemalloc too. */
size_t I_REPLACE_SONAME_FNNAME_ZU(NONE, kvd_refill_module_cache)(size_t class_index) { return 0; }

void *REPLACE(malloc)(size_t size) { return malloc(round_to_size_class(size)); }
void *REPLACE(calloc)(size_t count, size_t size) { return calloc(1, round_to_size_class(count * size)); }
void *REPLACE(realloc)(void *pointer, size_t size) { return realloc(pointer, round_to_size_class(size)); }
size_t REPLACE(malloc_usable_size)(void *pointer) { return malloc_usable_size(pointer); }
void REPLACE(free)(void *pointer) { free(pointer); }
void REPLACE(dallocx)(void *pointer, int flags) { free(pointer); }
void REPLACE(sdallocx)(void *pointer, size_t size, int flags) { free(pointer); }
void *REPLACE(mallocx)(size_t size, int flags) { return allocate_with_flags(size, flags); }

void *REPLACE(rallocx)(void *old_pointer, size_t size, int flags) {
    size_t old_size = malloc_usable_size(old_pointer);
    void *pointer = allocate_with_flags(size, flags);
    if (pointer) {
        memcpy(pointer, old_pointer, old_size < size ? old_size : size);
        free(old_pointer);
    }
    return pointer;
}
