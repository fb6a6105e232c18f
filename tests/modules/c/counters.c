/* A data type: a counter with padding. The module also saves the number of writes, outside the keys. */

#include <unistd.h>

#include "api.h"

#define READ 1
#define WRITE 2
#define LARGE_PADDING_LEN 100000

typedef struct Key Key;
typedef struct Type Type;
typedef struct Io Io;
typedef struct Digest Digest;
typedef struct Defrag Defrag;
typedef struct RdbStream RdbStream;

typedef struct {
    long long count;
    char *padding;
    size_t padding_len;
} Counter;

/* Version 3 of the type's callbacks. */
typedef struct {
    uint64_t version;
    void *load, *save, *rewrite, *estimate_memory, *digest, *free, *load_aux, *save_aux;
    int aux_triggers;
    void *get_free_effort, *unlink, *copy, *defragment;
} TypeMethods;

API(void *, Alloc, (size_t))
API(void *, Calloc, (size_t, size_t))
API(void, Free, (void *))
API(Type *, CreateDataType, (Context *, const char *name, int version, TypeMethods *))
API(Key *, OpenKey, (Context *, String *, int mode))
API(void, AutoMemory, (Context *))
API(int, KeyType, (Key *))
API(Type *, ModuleTypeGetType, (Key *))
API(void *, ModuleTypeGetValue, (Key *))
API(int, ModuleTypeSetValue, (Key *, Type *, void *))
API(int, ReplicateVerbatim, (Context *))
API(void, SaveSigned, (Io *, int64_t))
API(void, SaveFloat, (Io *, float))
API(void, SaveDouble, (Io *, double))
API(void, SaveLongDouble, (Io *, long double))
API(void, SaveStringBuffer, (Io *, const char *, size_t))
API(int64_t, LoadSigned, (Io *))
API(float, LoadFloat, (Io *))
API(double, LoadDouble, (Io *))
API(long double, LoadLongDouble, (Io *))
API(char *, LoadStringBuffer, (Io *, size_t *))
API(void, DigestAddLongLong, (Digest *, long long))
API(void, DigestAddStringBuffer, (Digest *, const char *, size_t))
API(void, DigestEndSequence, (Digest *))
API(void *, DefragAlloc, (Defrag *, void *))
API(RdbStream *, RdbStreamCreateFromFile, (const char *))
API(void, RdbStreamFree, (RdbStream *))
API(int, RdbSave, (Context *, RdbStream *, int flags))
API(int, RdbLoad, (Context *, RdbStream *, int flags))

static Type *counter_type;
static long long write_count, unlink_count, early_save_count, move_count;
static _Atomic long long live_count;
static int is_opening_key;

/* The module's arguments: the encoding version, and whether it saves `write_count`. */
static long long encoding_version = 1, saves_aux = 1;

static Counter *create_counter(long long count, size_t padding_len) {
    Counter *counter = Alloc(sizeof *counter);
    *counter = (Counter){count, Calloc(1, padding_len + 1), padding_len};
    live_count++;
    return counter;
}

static void free_counter(Counter *counter) {
    Free(counter->padding);
    Free(counter);
    live_count--;
}

static void save_counter(Io *io, Counter *counter) {
    early_save_count += is_opening_key;
    SaveSigned(io, counter->count);
    SaveFloat(io, 0.1f);
    SaveDouble(io, 0.2);
    SaveLongDouble(io, 0.3L);
    SaveStringBuffer(io, counter->padding, counter->padding_len);
}

static Counter *load_counter(Io *io, int version) {
    /* Lets a test prolong the loading. */
    if (access("slow-loading", F_OK) == 0) usleep(60000);
    long long count = LoadSigned(io);
    if (version > encoding_version || LoadFloat(io) != 0.1f || LoadDouble(io) != 0.2) return NULL;
    if (LoadLongDouble(io) != 0.3L) return NULL;
    Counter *counter = create_counter(count, 0);
    Free(counter->padding);
    counter->padding = LoadStringBuffer(io, &counter->padding_len);
    return counter;
}

static void digest_counter(Digest *digest, Counter *counter) {
    DigestAddLongLong(digest, counter->count);
    DigestAddStringBuffer(digest, counter->padding, counter->padding_len);
    DigestEndSequence(digest);
}

static size_t estimate_memory(Counter *counter) { return sizeof *counter + counter->padding_len; }
static size_t get_free_effort(String *key, Counter *counter) { return counter->padding_len < LARGE_PADDING_LEN; }
static void unlink_counter(String *key, Counter *counter) { unlink_count++; }
static void save_aux(Io *io, int position) { SaveSigned(io, write_count); }

static Counter *copy_counter(String *source, String *target, Counter *counter) {
    return create_counter(counter->count, counter->padding_len);
}

static int defragment_counter(Defrag *defrag, String *key, Counter **counter) {
    void *moved_counter = DefragAlloc(defrag, *counter);
    if (moved_counter) *counter = moved_counter;
    void *moved_padding = DefragAlloc(defrag, (*counter)->padding);
    if (moved_padding) (*counter)->padding = moved_padding;
    move_count += moved_counter || moved_padding;
    return 0;
}

static int load_aux(Io *io, int version, int position) {
    write_count = LoadSigned(io);
    return OK;
}

/* COUNTER.ADD key increment [padding-length] */
static int add_to_counter(Context *ctx, String **argv, int argc) {
    long long increment, padding_len = 0;
    if (argc < 3 || StringToLongLong(argv[2], &increment) != OK) return WrongArity(ctx);
    if (argc > 3) StringToLongLong(argv[3], &padding_len);
    AutoMemory(ctx);
    is_opening_key = 1;
    Key *key = OpenKey(ctx, argv[1], READ | WRITE);
    is_opening_key = 0;
    if (KeyType(key) == 0) ModuleTypeSetValue(key, counter_type, create_counter(0, padding_len));
    if (ModuleTypeGetType(key) != counter_type) return ReplyWithError(ctx, "WRONGTYPE not a counter");
    Counter *counter = ModuleTypeGetValue(key);
    write_count++;
    ReplicateVerbatim(ctx);
    return ReplyWithLongLong(ctx, counter->count += increment);
}

static int get_counter(Context *ctx, String **argv, int argc) {
    AutoMemory(ctx);
    Counter *counter = ModuleTypeGetValue(OpenKey(ctx, argv[1], READ));
    return counter ? ReplyWithLongLong(ctx, counter->count) : ReplyWithNull(ctx);
}

/* COUNTER.STAT <writes | unlinks | early-saves | moves | live> */
static int get_statistic(Context *ctx, String **argv, int argc) {
    switch (*StringPtrLen(argv[1], NULL)) {
    case 'w': return ReplyWithLongLong(ctx, write_count);
    case 'u': return ReplyWithLongLong(ctx, unlink_count);
    case 'e': return ReplyWithLongLong(ctx, early_save_count);
    case 'm': return ReplyWithLongLong(ctx, move_count);
    default: return ReplyWithLongLong(ctx, live_count);
    }
}

/* COUNTER.FILE <save | load> path */
static int use_file(Context *ctx, String **argv, int argc) {
    RdbStream *stream = RdbStreamCreateFromFile(StringPtrLen(argv[2], NULL));
    int status = (*StringPtrLen(argv[1], NULL) == 's' ? RdbSave : RdbLoad)(ctx, stream, 0);
    RdbStreamFree(stream);
    return status == OK ? ReplyWithSimpleString(ctx, "OK") : ReplyWithError(ctx, "ERR failed");
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    if (init_module(ctx, "counters") != OK) return ERR;
    if (argc > 0) StringToLongLong(argv[0], &encoding_version);
    if (argc > 1) StringToLongLong(argv[1], &saves_aux);
    TypeMethods methods = {
        3, load_counter, save_counter, NULL, estimate_memory, digest_counter, free_counter, load_aux, save_aux,
        saves_aux ? 3 : 0, get_free_effort, unlink_counter, copy_counter, defragment_counter,
    };
    counter_type = CreateDataType(ctx, "counter-t", encoding_version, &methods);
    return !counter_type || CreateCommand(ctx, "counter.add", add_to_counter, "write deny-oom", 1, 1, 1)
        || CreateCommand(ctx, "counter.get", get_counter, "readonly", 1, 1, 1)
        || CreateCommand(ctx, "counter.stat", get_statistic, "", 0, 0, 0)
        || CreateCommand(ctx, "counter.file", use_file, "write", 0, 0, 0);
}
