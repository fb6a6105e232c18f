/* Makes the server read freed memory, and then fails to load. .ci/memcheck checks that valgrind reports it. */
#include "api.h"

API(void *, Calloc, (size_t, size_t))
API(void, Free, (void *))
API(String *, CreateString, (Context *, const char *, size_t))

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    init_module(ctx, "faulty");
    char *bytes = Calloc(1, 128);
    Free(bytes);
    CreateString(ctx, bytes, 128);
    return ERR;
}
