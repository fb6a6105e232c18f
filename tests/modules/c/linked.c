/* A module for Valkey's prefix, which also links to symbols of the server's executable. */

#define API_PREFIX "ValkeyModule_"
#include "api.h"

#define ERRORS_AS_REPLIES (1 << 8)
#define ALLOW_BLOCKING (1 << 11)

typedef struct {
    uint64_t version;
    void *typed_handlers[20];
    void (*on_blocked)(void *data, Context *, void *handle);
    int (*on_encoded)(void *data, Context *, const char *bytes, size_t len);
} ReplyHandlers;

API(int, CallArgv, (Context *, String **, int, int flags, const ReplyHandlers *, void *data))

int VM_ReplyRaw(Context *, const char *bytes, size_t len);
int VM_CallArgvAbort(void *handle);
int moduleCallArgv(Context *, String **, int, int flags, const ReplyHandlers *, void *data);

static int forward_encoded(void *data, Context *ctx, const char *bytes, size_t len) {
    return VM_ReplyRaw(ctx, bytes, len);
}

static int forward_call(Context *ctx, String **argv, int argc) {
    ReplyHandlers handlers = {.version = 1, .on_encoded = forward_encoded};
    return CallArgv(ctx, argv + 1, argc - 1, ERRORS_AS_REPLIES, &handlers, NULL);
}

static void store_handle(void *data, Context *ctx, void *handle) {
    *(void **)data = handle;
}

/* Calls a command that blocks, and replies with the status of aborting it. */
static int abort_call(Context *ctx, String **argv, int argc) {
    ReplyHandlers handlers = {.version = 1, .on_blocked = store_handle};
    void *handle = NULL;
    moduleCallArgv(ctx, argv + 1, argc - 1, ALLOW_BLOCKING, &handlers, &handle);
    return ReplyWithLongLong(ctx, VM_CallArgvAbort(handle));
}

int ValkeyModule_OnLoad(Context *ctx, String **argv, int argc) {
    return init_module(ctx, "linked") || CreateCommand(ctx, "linked.forward", forward_call, "", 0, 0, 0) ||
           CreateCommand(ctx, "linked.abort", abort_call, "", 0, 0, 0);
}
