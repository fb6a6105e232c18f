/* A module that uses reply buffers, subkeys, slot ranges, and the functions that need no lock. */

#include <pthread.h>
#include <stdlib.h>

#include "api.h"

typedef struct BlockedClient BlockedClient;
typedef struct {
    int32_t count;
    struct {
        uint16_t first, last;
    } ranges[];
} SlotRanges;
typedef void (*SubkeyCallback)(Context *, int, const char *event, String *key, String **subkeys, int count);

API(void, AutoMemory, (Context *))
API(CallReply *, Call, (Context *, const char *name, const char *format, ...))
API(void, FreeCallReply, (CallReply *))
API(int, ReplyWithArray, (Context *, long len))
API(void, ReplySetArrayLength, (Context *, long len))
API(BlockedClient *, BlockClient, (Context *, void *, void *, void *, long long timeout_ms))
API(int, UnblockClient, (BlockedClient *, void *))
API(Context *, GetThreadSafeContext, (BlockedClient *))
API(void, FreeThreadSafeContext, (Context *))
API(void, ThreadSafeContextLock, (Context *))
API(void, ThreadSafeContextUnlock, (Context *))
API(int, SelectDb, (Context *, int))
API(float, GetUsedMemoryRatioEstimate, (void))
API(Context *, CreateReplyBufferContext, (Context *))
API(int, ResetReplyBuffer, (Context *))
API(int, ReplyWithBufferedReply, (Context *, Context *buffer))
API(int, SubscribeToKeyspaceEventsWithSubkeys, (Context *, int mask, int flags, SubkeyCallback))
API(int, UnsubscribeFromKeyspaceEventsWithSubkeys, (Context *, int mask, int flags, SubkeyCallback))
API(int, NotifyKeyspaceEventWithSubkeys, (Context *, int mask, const char *event, String *key, String **subkeys, int count))
API(SlotRanges *, ClusterGetLocalSlotRanges, (Context *))
API(void, ClusterFreeSlotRanges, (Context *, SlotRanges *))
API(int, ClusterCanAccessKeysInSlot, (int slot))
API(const char *, ClusterCanonicalKeyNameInSlot, (unsigned slot))
API(unsigned, ClusterKeySlotC, (const char *, size_t))
API(int, CreateKeyMetaClass, (Context *, const char *name, int version, void *config))

enum { NOTIFY_HASH = 1 << 6, SUBKEYS_REQUIRED = 1, SLOT_COUNT = 16384 };

static BlockedClient *blocked_client;
static String **blocked_argv;
static char event_log[256];
static void (*future_function)(void);

/* UTIL.BLOCK text: blocks, and neither copies nor retains its arguments. */
static int block_with_arguments(Context *ctx, String **argv, int argc) {
    blocked_client = BlockClient(ctx, NULL, NULL, NULL, 0);
    blocked_argv = argv;
    return OK;
}

/* UTIL.UNBLOCK ...: replies to the blocked client with its own argument. */
static int unblock_with_argument(Context *ctx, String **argv, int argc) {
    Context *client_ctx = GetThreadSafeContext(blocked_client);
    ReplyWithString(client_ctx, blocked_argv[1]);
    FreeThreadSafeContext(client_ctx);
    UnblockClient(blocked_client, NULL);
    return ReplyWithSimpleString(ctx, "OK");
}

static void *write_in_other_database(void *blocked) {
    Context *ctx = GetThreadSafeContext(blocked);
    ReplyWithArray(ctx, 3);
    ReplyWithLongLong(ctx, SelectDb(ctx, 3));
    ReplyWithLongLong(ctx, SelectDb(ctx, 1000));
    ReplyWithLongLong(ctx, GetUsedMemoryRatioEstimate() > 0);
    ThreadSafeContextLock(ctx);
    FreeCallReply(Call(ctx, "SET", "!cc", "key", "value"));
    ThreadSafeContextUnlock(ctx);
    FreeThreadSafeContext(ctx);
    UnblockClient(blocked, NULL);
    return NULL;
}

/* UTIL.THREAD: a thread selects database 3 and a missing one, reads the memory ratio, and only then takes the lock. */
static int start_thread(Context *ctx, String **argv, int argc) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, write_in_other_database, BlockClient(ctx, NULL, NULL, NULL, 0)) != 0) abort();
    pthread_detach(thread);
    return OK;
}

/* UTIL.BUFFER: returns what it has buffered, and then the status of each move. */
static int reply_through_buffer(Context *ctx, String **argv, int argc) {
    Context *buffer = CreateReplyBufferContext(ctx);
    ReplyWithArray(ctx, 6);
    ReplyWithError(buffer, "DISCARDED error");
    ResetReplyBuffer(buffer);
    ReplyWithArray(buffer, -1);
    ReplyWithError(buffer, "BUFFERED error");
    int incomplete_status = ReplyWithBufferedReply(ctx, buffer);
    ReplySetArrayLength(buffer, 1);
    int complete_status = ReplyWithBufferedReply(ctx, buffer);
    int empty_status = ReplyWithBufferedReply(ctx, buffer);
    int statuses[] = {incomplete_status, complete_status, empty_status, ReplyWithBufferedReply(buffer, buffer), ReplyWithBufferedReply(buffer, ctx)};
    for (int index = 0; index < 5; index++) ReplyWithLongLong(ctx, statuses[index]);
    FreeThreadSafeContext(buffer);
    return OK;
}

static void log_event(Context *ctx, int mask, const char *event, String *key, String **subkeys, int count) {
    size_t len = strlen(event_log);
    snprintf(event_log + len, sizeof event_log - len, "%s %s %d %s;", event, StringPtrLen(key, NULL), count,
             subkeys ? StringPtrLen(subkeys[count - 1], NULL) : "null");
}

/* UTIL.SUBKEYS key subkey ...: returns the events of an HSET and of a notification, which it has subscribed to. */
static int observe_subkeys(Context *ctx, String **argv, int argc) {
    if (SubscribeToKeyspaceEventsWithSubkeys(ctx, NOTIFY_HASH, SUBKEYS_REQUIRED, log_event) == OK) abort();
    SubscribeToKeyspaceEventsWithSubkeys(ctx, NOTIFY_HASH, 0, log_event);
    FreeCallReply(Call(ctx, "HSET", "sss", argv[1], argv[2], argv[2]));
    NotifyKeyspaceEventWithSubkeys(ctx, NOTIFY_HASH, "custom", argv[1], argv + 2, argc - 2);
    UnsubscribeFromKeyspaceEventsWithSubkeys(ctx, NOTIFY_HASH, 0, log_event);
    NotifyKeyspaceEventWithSubkeys(ctx, NOTIFY_HASH, "unobserved", argv[1], NULL, 0);
    return ReplyWithSimpleString(ctx, event_log);
}

/* UTIL.SLOTS: returns the number of local ranges, the bounds of the first, and the number of accessible slots. */
static int describe_slots(Context *ctx, String **argv, int argc) {
    AutoMemory(ctx);
    ClusterFreeSlotRanges(ctx, ClusterGetLocalSlotRanges(ctx));
    SlotRanges *slots = ClusterGetLocalSlotRanges(ctx);
    int accessible_count = 0;
    for (int slot = -1; slot <= SLOT_COUNT; slot++) accessible_count += ClusterCanAccessKeysInSlot(slot);
    for (unsigned slot = 0; slot < SLOT_COUNT; slot++) {
        const char *name = ClusterCanonicalKeyNameInSlot(slot);
        if (!*name || ClusterKeySlotC(name, strlen(name)) != slot) return ReplyWithError(ctx, "ERR a name is in another slot");
    }
    ReplyWithArray(ctx, 4);
    ReplyWithLongLong(ctx, slots->count);
    ReplyWithLongLong(ctx, slots->ranges[0].first);
    ReplyWithLongLong(ctx, slots->ranges[0].last);
    return ReplyWithLongLong(ctx, accessible_count);
}

static int create_metadata_class(Context *ctx, String **argv, int argc) {
    return ReplyWithLongLong(ctx, CreateKeyMetaClass(ctx, "meta", 1, NULL));
}

static int call_future_function(Context *ctx, String **argv, int argc) {
    future_function();
    return OK;
}

/* With the argument "future", it requests a function that no server has. With "fail", it fails before it has a name. */
int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    int (*get_api)(const char *, void *) = *(int (**)(const char *, void *))ctx;
    get_api("RedisModule_StringPtrLen", &StringPtrLen);
    const char *mode = argc > 0 ? StringPtrLen(argv[0], NULL) : "";
    if (strcmp(mode, "future") == 0) get_api("RedisModule_FutureFunction", &future_function);
    return strcmp(mode, "fail") == 0 || init_module(ctx, "utilities")
        || CreateCommand(ctx, "util.block", block_with_arguments, "", 0, 0, 0)
        || CreateCommand(ctx, "util.unblock", unblock_with_argument, "", 0, 0, 0)
        || CreateCommand(ctx, "util.thread", start_thread, "write", 0, 0, 0)
        || CreateCommand(ctx, "util.buffer", reply_through_buffer, "", 0, 0, 0)
        || CreateCommand(ctx, "util.subkeys", observe_subkeys, "write", 1, 1, 1)
        || CreateCommand(ctx, "util.slots", describe_slots, "", 0, 0, 0)
        || CreateCommand(ctx, "util.metadata", create_metadata_class, "", 0, 0, 0)
        || CreateCommand(ctx, "util.future", call_future_function, "", 0, 0, 0);
}
