/* Makes the server reject writes from the keyspace event of the key "last". */
#include "api.h"

#define NOTIFY_STRING (1 << 3)

API(CallReply *, Call, (Context *, const char *name, const char *format, ...))
API(void, FreeCallReply, (CallReply *))
API(int, SubscribeToKeyspaceEvents, (Context *, int mask, int (*)(Context *, int, const char *, String *)))

static int handle_keyspace_event(Context *ctx, int type, const char *event, String *key) {
    if (strcmp(StringPtrLen(key, NULL), "last") == 0) {
        FreeCallReply(Call(ctx, "CONFIG", "ccc", "SET", "min-replicas-to-write", "1"));
    }
    return OK;
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    return init_module(ctx, "write_guard") || SubscribeToKeyspaceEvents(ctx, NOTIFY_STRING, handle_keyspace_event);
}
