/* A module with timers, threads, blocked clients and event subscriptions.
 *
 * With the argument "write", a timer and a thread each increment a counter forever, whatever the server's role. */

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "api.h"

typedef struct BlockedClient BlockedClient;
typedef struct Key Key;
typedef struct {
    uint64_t id, version;
} Event;
typedef void (*DataCallback)(Context *, void *);

API(CallReply *, Call, (Context *, const char *name, const char *format, ...))
API(int, CallReplyType, (CallReply *))
API(void, FreeCallReply, (CallReply *))
API(int, ReplyWithCallReply, (Context *, CallReply *))
API(void, CallReplyPromiseSetUnblockHandler, (CallReply *, void (*)(Context *, CallReply *, void *), void *))
API(int, Replicate, (Context *, const char *name, const char *format, ...))
API(String *, CreateString, (Context *, const char *, size_t))
API(void, FreeString, (Context *, String *))
API(Key *, OpenKey, (Context *, String *, int mode))
API(void, CloseKey, (Key *))
API(int, StringSet, (Key *, String *))
API(size_t, ValueLength, (Key *))
API(const String *, GetKeyNameFromModuleKey, (Key *))
API(uint64_t, CreateTimer, (Context *, long long period_ms, DataCallback, void *))
API(int, StopTimer, (Context *, uint64_t id, void **data))
API(BlockedClient *, BlockClient, (Context *, CommandFunction, CommandFunction, DataCallback, long long timeout_ms))
API(BlockedClient *, BlockClientOnKeys, (Context *, CommandFunction, CommandFunction, DataCallback, long long timeout_ms, String **, int, void *))
API(int, UnblockClient, (BlockedClient *, void *))
API(void, SetDisconnectCallback, (BlockedClient *, void (*)(Context *, BlockedClient *)))
API(void *, GetBlockedClientPrivateData, (Context *))
API(int, BlockedClientDisconnected, (Context *))
API(Context *, GetThreadSafeContext, (BlockedClient *))
API(Context *, GetDetachedThreadSafeContext, (Context *))
API(void, FreeThreadSafeContext, (Context *))
API(void, ThreadSafeContextLock, (Context *))
API(void, ThreadSafeContextUnlock, (Context *))
API(int, SubscribeToKeyspaceEvents, (Context *, int mask, int (*)(Context *, int, const char *, String *)))
API(int, AddPostNotificationJob, (Context *, DataCallback, void *, void (*)(void *)))
API(int, SubscribeToServerEvent, (Context *, Event, void (*)(Context *, Event, uint64_t, void *)))
API(void, Yield, (Context *, int flags, const char *busy_reply))
API(int, EventLoopAdd, (int descriptor, int mask, void (*)(int, void *, int), void *))
API(int, EventLoopDel, (int descriptor, int mask))

enum { REPLY_NULL = 4, REPLY_PROMISE = 12, OPEN_WRITE = 2, YIELD_CLIENTS = 2, READABLE = 1 };
enum { NOTIFY_GENERIC = 1 << 2, NOTIFY_STRING = 1 << 3, NOTIFY_EXPIRED = 1 << 8, NOTIFY_LOADED = 1 << 12 };
enum { EVENT_ROLE = 0, EVENT_PERSISTENCE = 1, EVENT_FLUSH = 2, EVENT_LOADING = 3, EVENT_KEY = 17 };

static char event_log[4096];

#define LOG_EVENT(format, ...) \
    snprintf(event_log + strlen(event_log), sizeof event_log - strlen(event_log), format ";", ##__VA_ARGS__)

static const char *get_text(const String *string) { return StringPtrLen(string, NULL); }

static long long parse_integer(String *string) { return atoll(get_text(string)); }

static void increment_key(Context *ctx, const char *key) { FreeCallReply(Call(ctx, "INCR", "!c", key)); }

static void start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, argument) != 0) abort();
    pthread_detach(thread);
}

/* EVENTS.LOG: returns the events since the last call. */
static int take_log(Context *ctx, String **argv, int argc) {
    ReplyWithSimpleString(ctx, event_log);
    event_log[0] = 0;
    return OK;
}

static void fire_timer(Context *ctx, void *key) {
    increment_key(ctx, key);
    free(key);
}

/* EVENTS.TIMER key period_ms: increments the key once, and returns the timer's id. */
static int start_timer(Context *ctx, String **argv, int argc) {
    return ReplyWithLongLong(ctx, CreateTimer(ctx, parse_integer(argv[2]), fire_timer, strdup(get_text(argv[1]))));
}

/* EVENTS.STOP id */
static int stop_timer(Context *ctx, String **argv, int argc) {
    void *key = NULL;
    int status = StopTimer(ctx, parse_integer(argv[1]), &key);
    free(key);
    return ReplyWithLongLong(ctx, status == OK);
}

static void repeat_increment(Context *ctx, void *key) {
    increment_key(ctx, key);
    CreateTimer(ctx, 2, repeat_increment, key);
}

static void *increment_forever(void *ctx) {
    for (;; usleep(2000)) {
        ThreadSafeContextLock(ctx);
        increment_key(ctx, "thread-count");
        ThreadSafeContextUnlock(ctx);
    }
    return NULL;
}

static void repeat_direct_write(Context *ctx, void *data) {
    String *name = CreateString(ctx, "direct", 6);
    Key *key = OpenKey(ctx, name, OPEN_WRITE);
    StringSet(key, name);
    CloseKey(key);
    Replicate(ctx, "SET", "ss", name, name);
    FreeString(ctx, name);
    CreateTimer(ctx, 2, repeat_direct_write, data);
}

/* EVENTS.DIRECT: starts a timer that sets the key "direct" through the key API forever. */
static int start_direct_writes(Context *ctx, String **argv, int argc) {
    CreateTimer(ctx, 0, repeat_direct_write, NULL);
    return ReplyWithSimpleString(ctx, "OK");
}

static void *increment_for_client(void *blocked) {
    Context *ctx = GetThreadSafeContext(blocked);
    ThreadSafeContextLock(ctx);
    CallReply *reply = Call(ctx, "INCR", "!Ec", "client-count");
    ThreadSafeContextUnlock(ctx);
    ReplyWithCallReply(ctx, reply);
    FreeCallReply(reply);
    FreeThreadSafeContext(ctx);
    UnblockClient(blocked, NULL);
    return NULL;
}

/* EVENTS.INCR: increments the key "client-count" on another thread. */
static int increment_on_thread(Context *ctx, String **argv, int argc) {
    start_thread(increment_for_client, BlockClient(ctx, NULL, NULL, NULL, 0));
    return OK;
}

static BlockedClient *waiting_client;

static int reply_with_data(Context *ctx, String **argv, int argc) {
    return ReplyWithSimpleString(ctx, GetBlockedClientPrivateData(ctx));
}

static int reply_to_timeout(Context *ctx, String **argv, int argc) { return ReplyWithSimpleString(ctx, "TIMEOUT"); }

static void free_data(Context *ctx, void *data) {
    LOG_EVENT("free %s %d", (char *)data, BlockedClientDisconnected(ctx));
    free(data);
}

static void log_disconnection(Context *ctx, BlockedClient *blocked) { LOG_EVENT("disconnect"); }

/* EVENTS.WAIT timeout_ms, and EVENTS.KEYWAIT timeout_ms key: blocks until EVENTS.RELEASE. */
static int wait_for_release(Context *ctx, String **argv, int argc) {
    waiting_client = BlockClient(ctx, reply_with_data, reply_to_timeout, free_data, parse_integer(argv[1]));
    SetDisconnectCallback(waiting_client, log_disconnection);
    return OK;
}

/* EVENTS.RELEASE reply */
static int release_client(Context *ctx, String **argv, int argc) {
    UnblockClient(waiting_client, strdup(get_text(argv[1])));
    return ReplyWithSimpleString(ctx, "OK");
}

static int try_pop(Context *ctx, String **argv, int argc) {
    CallReply *reply = Call(ctx, "LPOP", "!s", argv[1]);
    int is_empty = CallReplyType(reply) == REPLY_NULL;
    if (!is_empty) ReplyWithCallReply(ctx, reply);
    FreeCallReply(reply);
    return is_empty ? ERR : OK;
}

/* EVENTS.POP key timeout_ms */
static int pop_or_block(Context *ctx, String **argv, int argc) {
    if (try_pop(ctx, argv, argc) == ERR) {
        BlockClientOnKeys(ctx, try_pop, reply_to_timeout, NULL, parse_integer(argv[2]), &argv[1], 1, NULL);
    }
    return OK;
}

static void forward_reply(Context *ctx, CallReply *reply, void *blocked) {
    Context *reply_ctx = GetThreadSafeContext(blocked);
    ReplyWithCallReply(reply_ctx, reply);
    FreeThreadSafeContext(reply_ctx);
    FreeCallReply(reply);
    UnblockClient(blocked, NULL);
}

/* EVENTS.CALL command [argument ...]: calls a command that may block. */
static int call_blocking_command(Context *ctx, String **argv, int argc) {
    CallReply *reply = Call(ctx, get_text(argv[1]), "!KEv", argv + 2, (size_t)argc - 2);
    if (CallReplyType(reply) == REPLY_PROMISE) {
        CallReplyPromiseSetUnblockHandler(reply, forward_reply, BlockClient(ctx, NULL, NULL, NULL, 0));
    } else {
        ReplyWithCallReply(ctx, reply);
    }
    FreeCallReply(reply);
    return OK;
}

static volatile int is_busy;

/* EVENTS.BUSY: yields until EVENTS.RESUME. */
static int yield_until_resumed(Context *ctx, String **argv, int argc) {
    for (is_busy = 1; is_busy; usleep(1000)) Yield(ctx, YIELD_CLIENTS, "the module is busy");
    return ReplyWithSimpleString(ctx, "OK");
}

static int resume_command(Context *ctx, String **argv, int argc) {
    is_busy = 0;
    return ReplyWithSimpleString(ctx, "OK");
}

/* It reads one byte at a time, so it depends on level-triggered readiness. */
static void read_byte(int descriptor, void *data, int mask) {
    char byte;
    if (read(descriptor, &byte, 1) == 1) {
        LOG_EVENT("%c", byte);
    } else {
        EventLoopDel(descriptor, READABLE);
        close(descriptor);
        UnblockClient(data, NULL);
    }
}

/* EVENTS.PIPE text: passes the text through a pipe, and returns the log. */
static int read_through_pipe(Context *ctx, String **argv, int argc) {
    int descriptors[2];
    const char *text = get_text(argv[1]);
    if (pipe(descriptors) != 0 || write(descriptors[1], text, strlen(text)) < 0) abort();
    close(descriptors[1]);
    return EventLoopAdd(descriptors[0], READABLE, read_byte, BlockClient(ctx, take_log, NULL, NULL, 0));
}

static void count_job(Context *ctx, void *data) { increment_key(ctx, "job-count"); }

/* Setting "appended" appends to it, and setting "job" adds a job. */
static int handle_keyspace_event(Context *ctx, int type, const char *event, String *key) {
    LOG_EVENT("%s %s", event, get_text(key));
    if (strcmp(event, "set") == 0 && strcmp(get_text(key), "appended") == 0) {
        FreeCallReply(Call(ctx, "APPEND", "!sc", key, "+suffix"));
    } else if (strcmp(get_text(key), "counted") == 0) {
        increment_key(ctx, "event-count");
    } else if (strcmp(get_text(key), "job") == 0) {
        AddPostNotificationJob(ctx, count_job, NULL, NULL);
    }
    return OK;
}

static void handle_server_event(Context *ctx, Event event, uint64_t subevent, void *data) {
    static const char *names[] = {"role", "persistence", "flush", "loading"};
    if (event.id == EVENT_KEY) {
        Key *key = ((Key **)data)[1];
        LOG_EVENT("removal %d %s %zu", (int)subevent, get_text(GetKeyNameFromModuleKey(key)), ValueLength(key));
    } else {
        LOG_EVENT("%s %d", names[event.id], (int)subevent);
    }
}

/* EVENTS.SUBSCRIBE keyspace | server | removals */
static int subscribe(Context *ctx, String **argv, int argc) {
    const char *subject = get_text(argv[1]);
    if (strcmp(subject, "keyspace") == 0) {
        SubscribeToKeyspaceEvents(ctx, NOTIFY_GENERIC | NOTIFY_STRING | NOTIFY_EXPIRED | NOTIFY_LOADED, handle_keyspace_event);
    } else if (strcmp(subject, "removals") == 0) {
        SubscribeToServerEvent(ctx, (Event){EVENT_KEY, 1}, handle_server_event);
    } else {
        for (uint64_t id = EVENT_ROLE; id <= EVENT_LOADING; id++) SubscribeToServerEvent(ctx, (Event){id, 1}, handle_server_event);
    }
    return ReplyWithSimpleString(ctx, "OK");
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    static const struct {
        const char *name;
        CommandFunction function;
        const char *flags;
        int key_index;
    } commands[] = {
        {"events.log", take_log, "", 0},
        {"events.timer", start_timer, "", 0},
        {"events.stop", stop_timer, "", 0},
        {"events.direct", start_direct_writes, "", 0},
        {"events.incr", increment_on_thread, "write", 0},
        {"events.wait", wait_for_release, "", 0},
        {"events.keywait", wait_for_release, "write", 2},
        {"events.release", release_client, "", 0},
        {"events.pop", pop_or_block, "write", 1},
        {"events.call", call_blocking_command, "write", 0},
        {"events.busy", yield_until_resumed, "", 0},
        {"events.resume", resume_command, "allow-busy", 0},
        {"events.pipe", read_through_pipe, "", 0},
        {"events.subscribe", subscribe, "", 0},
    };
    if (init_module(ctx, "events") != OK) return ERR;
    for (size_t index = 0; index < sizeof commands / sizeof *commands; index++) {
        int key_index = commands[index].key_index;
        if (CreateCommand(ctx, commands[index].name, commands[index].function, commands[index].flags, key_index, key_index, key_index) != OK) return ERR;
    }
    if (argc == 1 && strcmp(get_text(argv[0]), "write") == 0) {
        CreateTimer(ctx, 0, repeat_increment, "timer-count");
        start_thread(increment_forever, GetDetachedThreadSafeContext(ctx));
    }
    return OK;
}
