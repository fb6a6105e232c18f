/* Commands, replies, strings, calls, replication, filters and shared functions. */

#include <errno.h>

#include "api.h"

typedef struct Command Command;
typedef struct FilterContext FilterContext;

typedef struct {
    const char *notes;
    uint64_t flags;
    int start_type;
    struct {
        const char *keyword;
        int start_index;
    } start;
    int pattern_type;
    int pattern[3];
} KeySpec;

typedef struct {
    int version;
    size_t history_entry_size, key_spec_size, argument_size;
} InfoSizes;

typedef struct {
    const InfoSizes *sizes;
    const char *summary, *complexity, *since;
    void *history;
    const char *tips;
    int arity;
    KeySpec *key_specs;
    void *arguments;
} CommandInfo;

API(void *, Alloc, (size_t))
API(void *, Realloc, (void *, size_t))
API(void, Free, (void *))
API(void *, PoolAlloc, (Context *, size_t))
API(void, AutoMemory, (Context *))
API(String *, CreateString, (Context *, const char *, size_t))
API(String *, CreateStringPrintf, (Context *, const char *, ...))
API(String *, CreateStringFromLongDouble, (Context *, long double, int))
API(String *, CreateStringFromCallReply, (CallReply *))
API(int, StringToLongDouble, (const String *, long double *))
API(int, StringAppendBuffer, (Context *, String *, const char *, size_t))
API(void, RetainString, (Context *, String *))
API(void, FreeString, (Context *, String *))
API(int, ReplyWithArray, (Context *, long))
API(int, ReplyWithMap, (Context *, long))
API(void, ReplySetArrayLength, (Context *, long))
API(void, ReplySetMapLength, (Context *, long))
API(int, ReplyWithDouble, (Context *, double))
API(int, ReplyWithLongDouble, (Context *, long double))
API(int, ReplyWithBool, (Context *, int))
API(int, ReplyWithErrorFormat, (Context *, const char *, ...))
API(int, ReplyWithCallReply, (Context *, CallReply *))
API(CallReply *, Call, (Context *, const char *, const char *, ...))
API(size_t, CallReplyLength, (CallReply *))
API(CallReply *, CallReplyArrayElement, (CallReply *, size_t))
API(void, FreeCallReply, (CallReply *))
API(int, Replicate, (Context *, const char *, const char *, ...))
API(int, ReplicateVerbatim, (Context *))
API(int, GetContextFlags, (Context *))
API(int, SelectDb, (Context *, int))
API(Command *, GetCommand, (Context *, const char *))
API(int, CreateSubcommand, (Command *, const char *, CommandFunction, const char *, int, int, int))
API(int, SetCommandInfo, (Command *, const CommandInfo *))
API(int, AddACLCategory, (Context *, const char *))
API(int, SetCommandACLCategories, (Command *, const char *))
API(int, IsKeysPositionRequest, (Context *))
API(void, KeyAtPos, (Context *, int))
API(int, RedactClientCommandArgument, (Context *, int))
API(void *, RegisterCommandFilter, (Context *, void (*)(FilterContext *), int))
API(String *, CommandFilterArgGet, (FilterContext *, int))
API(int, CommandFilterArgReplace, (FilterContext *, int, String *))
API(int, ExportSharedAPI, (Context *, const char *, void *))
API(void *, GetSharedAPI, (Context *, const char *))
API(int, Fork, (void *, void *))

static long long total;
static String *retained_string;
static void *allocation;

static int has_text(String *string, const char *text) {
    return string && strcmp(StringPtrLen(string, NULL), text) == 0;
}

static int echo(Context *ctx, String **argv, int argc) {
    return argc == 2 ? ReplyWithString(ctx, argv[1]) : WrongArity(ctx);
}

static int reply_nested(Context *ctx, String **argv, int argc) {
    AutoMemory(ctx);
    ReplyWithArray(ctx, -1);
    ReplyWithMap(ctx, -1);
    ReplyWithString(ctx, CreateStringPrintf(ctx, "%s-%d-%.1f", "key", 7, 0.5));
    ReplyWithDouble(ctx, 1.5);
    ReplySetMapLength(ctx, 1);
    ReplyWithBool(ctx, 1);
    ReplyWithErrorFormat(ctx, "CUSTOM line\r\n%d", 2);
    ReplySetArrayLength(ctx, 3);
    return OK;
}

static int double_number(Context *ctx, String **argv, int argc) {
    long double number;
    AutoMemory(ctx);
    if (argc != 2 || StringToLongDouble(argv[1], &number) != OK) return ReplyWithError(ctx, "ERR not a number");
    ReplyWithArray(ctx, 2);
    ReplyWithLongDouble(ctx, 2 * number);
    return ReplyWithString(ctx, CreateStringFromLongDouble(ctx, 2 * number, 0));
}

/* Replies with the previous call's argument, and retains this one with a suffix. */
static int swap_retained(Context *ctx, String **argv, int argc) {
    if (retained_string) {
        StringAppendBuffer(NULL, retained_string, "!", 1);
        ReplyWithString(ctx, retained_string);
        FreeString(NULL, retained_string);
    } else {
        ReplyWithNull(ctx);
    }
    RetainString(ctx, argv[1]);
    retained_string = argv[1];
    return OK;
}

/* Resizes the module's one allocation, and frees it for the size 0. */
static int resize_allocation(Context *ctx, String **argv, int argc) {
    long long size;
    StringToLongLong(argv[1], &size);
    memset(PoolAlloc(ctx, 1 << 22), 0, 64);
    if (size == 0) Free(allocation);
    allocation = size == 0 ? NULL : allocation ? Realloc(allocation, size) : Alloc(size);
    return ReplyWithSimpleString(ctx, "OK");
}

/* basic.call FORMAT COMMAND [ARG ...], where FORMAT has flags and then "v". */
static int call_command(Context *ctx, String **argv, int argc) {
    CallReply *reply = Call(ctx, StringPtrLen(argv[2], NULL), StringPtrLen(argv[1], NULL), argv + 3, (size_t)argc - 3);
    if (!reply) {
        const char *name = errno == ENOENT ? "ENOENT" : errno == EINVAL ? "EINVAL" : errno == EACCES ? "EACCES"
                         : errno == ENOSPC ? "ENOSPC" : errno == EPERM ? "EPERM" : errno == EBADF ? "EBADF" : "other";
        return ReplyWithErrorFormat(ctx, "ERRNO %s", name);
    }
    if (ReplyWithCallReply(ctx, reply) != OK) ReplyWithError(ctx, "ERR the reply needs RESP3");
    FreeCallReply(reply);
    return OK;
}

static int get_last_element(Context *ctx, String **argv, int argc) {
    AutoMemory(ctx);
    CallReply *reply = Call(ctx, "LRANGE", "slc", argv[1], 0LL, "-1");
    return ReplyWithString(ctx, CreateStringFromCallReply(CallReplyArrayElement(reply, CallReplyLength(reply) - 1)));
}

/* Like SADD, but it is replicated as itself, also if it fails. */
static int add_member(Context *ctx, String **argv, int argc) {
    ReplicateVerbatim(ctx);
    if (argc != 3) return WrongArity(ctx);
    AutoMemory(ctx);
    return ReplyWithCallReply(ctx, Call(ctx, "SADD", "ss", argv[1], argv[2]));
}

/* Changes the module's own state, and no key. */
static int increment_total(Context *ctx, String **argv, int argc) {
    Replicate(ctx, "basic.total", "cl", "set", ++total);
    return ReplyWithLongLong(ctx, total);
}

static int set_total(Context *ctx, String **argv, int argc) {
    StringToLongLong(argv[2], &total);
    return ReplyWithSimpleString(ctx, "OK");
}

static int get_total(Context *ctx, String **argv, int argc) {
    return ReplyWithLongLong(ctx, total);
}

/* Its last argument is a key. */
static int report_last_key(Context *ctx, String **argv, int argc) {
    if (!IsKeysPositionRequest(ctx)) return ReplyWithSimpleString(ctx, "OK");
    KeyAtPos(ctx, argc - 1);
    KeyAtPos(ctx, argc);
    return OK;
}

/* Replies with the flags for a script, a transaction and a master. */
static int get_flags(Context *ctx, String **argv, int argc) {
    return ReplyWithLongLong(ctx, GetContextFlags(ctx) & 7);
}

static int select_db(Context *ctx, String **argv, int argc) {
    long long db;
    StringToLongLong(argv[1], &db);
    return ReplyWithLongLong(ctx, SelectDb(ctx, db));
}

static int redact_first_argument(Context *ctx, String **argv, int argc) {
    return ReplyWithLongLong(ctx, RedactClientCommandArgument(ctx, 1));
}

static int try_fork(Context *ctx, String **argv, int argc) {
    return ReplyWithLongLong(ctx, Fork(NULL, NULL));
}

static void replace_alias(FilterContext *filter) {
    if (has_text(CommandFilterArgGet(filter, 0), "store")) CommandFilterArgReplace(filter, 0, CreateString(NULL, "SET", 3));
}

static int describe_keyword_command(Command *command) {
    static const InfoSizes sizes = {1, 0, sizeof(KeySpec), 0};
    /* RO and ACCESS. After the keyword KEYS comes the number of keys, and then the keys. */
    KeySpec specs[] = {{NULL, 1 | 1 << 4, 3, {"KEYS", 1}, 3, {0, 1, 1}}, {0}};
    CommandInfo info = {.sizes = &sizes, .summary = "Has keys.", .tips = "a_tip", .arity = -2, .key_specs = specs};
    return SetCommandInfo(command, &info);
}

static int create_commands(Context *ctx) {
    static const struct {
        const char *name;
        CommandFunction function;
        const char *flags;
        int key_index;
    } commands[] = {
        {"basic.echo", echo, "fast"},
        {"basic.nested", reply_nested, ""},
        {"basic.double", double_number, ""},
        {"basic.swap", swap_retained, ""},
        {"basic.resize", resize_allocation, ""},
        {"basic.call", call_command, ""},
        {"basic.last", get_last_element, "readonly", 1},
        {"basic.add", add_member, "write deny-oom", 1},
        {"basic.total", NULL, ""},
        {"basic.lastkey", report_last_key, "readonly getkeys-api"},
        {"basic.keyword", get_total, "readonly"},
        {"basic.flags", get_flags, ""},
        {"basic.select", select_db, "deny-script"},
        {"basic.redact", redact_first_argument, ""},
        {"basicfork", try_fork, ""},
    };
    for (size_t index = 0; index < sizeof commands / sizeof *commands; index++) {
        int key_index = commands[index].key_index;
        if (CreateCommand(ctx, commands[index].name, commands[index].function, commands[index].flags, key_index, key_index, 1)) return ERR;
    }
    Command *container = GetCommand(ctx, "basic.total");
    return CreateSubcommand(container, "incr", increment_total, "write", 0, 0, 0) ||
           CreateSubcommand(container, "set", set_total, "write", 0, 0, 0) ||
           CreateSubcommand(container, "get", get_total, "readonly", 0, 0, 0) ||
           describe_keyword_command(GetCommand(ctx, "basic.keyword")) || AddACLCategory(ctx, "sample") ||
           SetCommandACLCategories(GetCommand(ctx, "basic.last"), "read sample");
}

/* The argument "user" loads it as another module that only imports a function, "filter" adds a command filter,
 * and any other argument is the name of a further command. */
int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    String *option = argc > 0 ? argv[0] : NULL;
    /* The option determines the name, so it is read before init_module. */
    (*(int (**)(const char *, void *))ctx)(API_PREFIX "StringPtrLen", &StringPtrLen);
    if (has_text(option, "user")) return init_module(ctx, "user") || GetSharedAPI(ctx, "echo") != (void *)echo;
    if (init_module(ctx, "basic") || create_commands(ctx) || ExportSharedAPI(ctx, "echo", (void *)echo)) return ERR;
    if (has_text(option, "filter")) return !RegisterCommandFilter(ctx, replace_alias, 0);
    return option && CreateCommand(ctx, StringPtrLen(option, NULL), echo, "", 0, 0, 0);
}

int RedisModule_OnUnload(Context *ctx) {
    if (retained_string) FreeString(NULL, retained_string);
    retained_string = NULL;
    return OK;
}
