/* Checks the allocator's functions. */
#include <pthread.h>

#include "api.h"

#define MAX_SIZE 2500
#define BLOCK_COUNT 100000

API(void *, Alloc, (size_t))
API(void *, Calloc, (size_t, size_t))
API(void *, Realloc, (void *, size_t))
API(size_t, MallocUsableSize, (void *))
API(void, Free, (void *))

static void *blocks[BLOCK_COUNT];

static int is_filled(const unsigned char *bytes, size_t len, unsigned char value) {
    while (len > 0 && bytes[len - 1] == value) len--;
    return len == 0;
}

/* Replies with the first size that fails, or with 0. */
static int check_sizes(Context *ctx, String **argv, int argc) {
    for (size_t size = 1; size < MAX_SIZE; size++) {
        size_t new_size = size * 37 % MAX_SIZE + 1;
        unsigned char *block = Calloc(size, 1);
        size_t usable_size = MallocUsableSize(block);
        int is_valid = usable_size >= size && is_filled(block, usable_size, 0) && (uintptr_t)block % (size > 8 ? 16 : 8) == 0;
        memset(block, 0xa5, usable_size);
        block = Realloc(block, new_size);
        is_valid &= MallocUsableSize(block) >= new_size && is_filled(block, new_size < size ? new_size : size, 0xa5);
        Free(block);
        if (!is_valid) return ReplyWithLongLong(ctx, size);
    }
    return ReplyWithLongLong(ctx, 0);
}

/* Allocates the blocks, with 128 bytes each, or frees them if they exist. */
static void *toggle_blocks(void *unused) {
    for (int index = 0; index < BLOCK_COUNT; index++) {
        void *old_block = blocks[index];
        Free(old_block);
        blocks[index] = old_block ? NULL : Alloc(128);
    }
    return NULL;
}

static int toggle_on_new_thread(Context *ctx, String **argv, int argc) {
    pthread_t thread;
    return ReplyWithLongLong(ctx, pthread_create(&thread, NULL, toggle_blocks, NULL) || pthread_join(thread, NULL));
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    return init_module(ctx, "allocator") || CreateCommand(ctx, "allocator.check", check_sizes, "", 0, 0, 0) ||
           CreateCommand(ctx, "allocator.toggle", toggle_on_new_thread, "", 0, 0, 0);
}
