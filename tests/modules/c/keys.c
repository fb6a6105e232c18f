/* Exercises the key API. Each command changes its key, and replies with the first check that fails, or OK. */

#include <errno.h>

#include "api.h"

#define READ 1
#define WRITE 2
#define CHECK(condition) \
    if (!(condition)) return ReplyWithError(ctx, "ERR failed: " #condition)
#define TEXT(literal) CreateString(ctx, literal, sizeof literal - 1)

typedef struct Key Key;
typedef struct Cursor Cursor;
typedef struct {
    uint64_t ms, seq;
} StreamId;

API(void, AutoMemory, (Context *))
API(String *, CreateString, (Context *, const char *, size_t))
API(String *, CreateStringFromLongLong, (Context *, long long))
API(int, ReplicateVerbatim, (Context *))
API(Key *, OpenKey, (Context *, String *, int mode))
API(void, CloseKey, (Key *))
API(int, KeyType, (Key *))
API(int, DeleteKey, (Key *))
API(size_t, ValueLength, (Key *))
API(int, SetAbsExpire, (Key *, long long))
API(long long, GetAbsExpire, (Key *))
API(int, StringSet, (Key *, String *))
API(char *, StringDMA, (Key *, size_t *, int mode))
API(int, StringTruncate, (Key *, size_t))
API(int, ListPush, (Key *, int end, String *))
API(String *, ListPop, (Key *, int end))
API(String *, ListGet, (Key *, long))
API(int, ListSet, (Key *, long, String *))
API(int, ListInsert, (Key *, long, String *))
API(int, ListDelete, (Key *, long))
API(int, HashSet, (Key *, int flags, ...))
API(int, HashGet, (Key *, int flags, ...))
API(int, ZsetAdd, (Key *, double, String *, int *flags))
API(int, ZsetIncrby, (Key *, double, String *, int *flags, double *))
API(int, ZsetRem, (Key *, String *, int *))
API(int, ZsetLastInScoreRange, (Key *, double, double, int, int))
API(String *, ZsetRangeCurrentElement, (Key *, double *))
API(int, ZsetRangePrev, (Key *))
API(int, ZsetRangeEndReached, (Key *))
API(int, StreamAdd, (Key *, int flags, StreamId *, String **, long))
API(int, StreamIteratorStart, (Key *, int flags, StreamId *, StreamId *))
API(int, StreamIteratorNextID, (Key *, StreamId *, long *))
API(int, StreamIteratorNextField, (Key *, String **, String **))
API(int, StreamIteratorDelete, (Key *))
API(int, StreamIteratorStop, (Key *))
API(long long, StreamTrimByLength, (Key *, int flags, long long))
API(Cursor *, ScanCursorCreate, (void))
API(void, ScanCursorDestroy, (Cursor *))
API(int, Scan, (Context *, Cursor *, void (*)(Context *, String *, Key *, void *), void *))
API(int, ScanKey, (Key *, Cursor *, void (*)(Key *, String *, String *, void *), void *))

static int equals(String *string, const char *text) { return string && strcmp(StringPtrLen(string, NULL), text) == 0; }

static Key *open_for_writing(Context *ctx, String *name) {
    AutoMemory(ctx);
    ReplicateVerbatim(ctx);
    return OpenKey(ctx, name, READ | WRITE);
}

static int check_string(Context *ctx, String **argv, int argc) {
    Key *key = open_for_writing(ctx, argv[1]);
    size_t len;
    CHECK(OpenKey(ctx, argv[1], READ) == NULL && SetAbsExpire(key, 1) == ERR);
    CHECK(StringSet(key, TEXT("abcdef")) == OK && KeyType(key) == 1);
    CHECK(StringTruncate(key, 100000) == OK && StringDMA(key, &len, READ)[5] == 'f' && len == 100000);
    StringDMA(key, &len, WRITE)[0] = 'A';
    CHECK(StringTruncate(key, 3) == OK && ValueLength(key) == 3);
    CHECK(SetAbsExpire(key, 99999999999999) == OK && GetAbsExpire(key) == 99999999999999);
    CHECK(DeleteKey(OpenKey(ctx, argv[1], READ)) == ERR);
    CHECK(ListPush(key, 0, TEXT("a")) == ERR && errno == ENOTSUP);
    return ReplyWithSimpleString(ctx, "OK");
}

static int check_list(Context *ctx, String **argv, int argc) {
    Key *key = open_for_writing(ctx, argv[1]);
    CHECK(ListPush(key, 0, TEXT("a")) == OK && equals(ListPop(key, 1), "a") && KeyType(key) == 0);
    for (int number = 0; number < 5000; number++) ListPush(key, 1, CreateStringFromLongLong(ctx, number));
    while (ValueLength(key) > 2) {
        /* With one handle for all deletions, Redis 8.12 removes other elements. */
        Key *temporary_key = OpenKey(ctx, argv[1], READ | WRITE);
        CHECK(ListDelete(temporary_key, ValueLength(key) / 2) == OK);
        CloseKey(temporary_key);
    }
    CHECK(ListInsert(key, -2, TEXT("b")) == OK && ListSet(key, 0, TEXT("a")) == OK);
    CHECK(equals(ListGet(key, -1), "4999") && ListGet(key, 3) == NULL && errno == EDOM);
    return ReplyWithSimpleString(ctx, "OK");
}

static int check_hash(Context *ctx, String **argv, int argc) {
    enum { ONLY_NEW = 1, C_NAMES = 4, EXISTS = 8, COUNT_ALL = 16 };
    Key *key = open_for_writing(ctx, argv[1]);
    String *value, *missing_value;
    int exists;
    CHECK(HashSet(key, COUNT_ALL, TEXT("a"), TEXT("1"), TEXT("b"), TEXT("2"), NULL) == 2);
    CHECK(HashSet(key, C_NAMES | ONLY_NEW, "a", TEXT("3"), "c", TEXT("4"), NULL) == 0 && errno == ENOENT);
    CHECK(HashSet(key, C_NAMES, "b", (String *)1, NULL) == 1);
    CHECK(HashGet(key, C_NAMES, "a", &value, "b", &missing_value, NULL) == OK && equals(value, "1") && !missing_value);
    CHECK(HashGet(key, EXISTS, TEXT("c"), &exists, NULL) == OK && exists);
    return ReplyWithSimpleString(ctx, "OK");
}

static int check_sorted_set(Context *ctx, String **argv, int argc) {
    enum { ONLY_NEW = 2, UPDATED = 8, SKIPPED = 16 };
    Key *key = open_for_writing(ctx, argv[1]);
    int flags = ONLY_NEW, is_removed;
    double score;
    for (int number = 1; number <= 4; number++) ZsetAdd(key, number, CreateStringFromLongLong(ctx, number), NULL);
    CHECK(ZsetAdd(key, 9, TEXT("1"), &flags) == OK && flags == SKIPPED);
    CHECK(ZsetIncrby(key, 0.5, TEXT("2"), &flags, &score) == OK && flags == UPDATED && score == 2.5);
    CHECK(ZsetRem(key, TEXT("1"), &is_removed) == OK && is_removed);
    CHECK(ZsetLastInScoreRange(key, 0, 4, 0, 1) == OK && equals(ZsetRangeCurrentElement(key, &score), "3"));
    CHECK(ZsetRangePrev(key) && !ZsetRangeEndReached(key) && !ZsetRangePrev(key) && ZsetRangeEndReached(key));
    return ReplyWithSimpleString(ctx, "OK");
}

static int check_stream(Context *ctx, String **argv, int argc) {
    enum { EXCLUSIVE = 1, REVERSE = 2 };
    Key *key = open_for_writing(ctx, argv[1]);
    String *pair[] = {TEXT("name"), TEXT("value")}, *value;
    StreamId id = {0, 0};
    long field_count;
    while (++id.ms <= 4) CHECK(StreamAdd(key, 0, &id, pair, 1) == OK);
    id.ms = 4;
    CHECK(StreamAdd(key, 0, &id, pair, 1) == ERR && errno == EDOM);
    CHECK(StreamIteratorStart(key, EXCLUSIVE | REVERSE, NULL, &id) == OK);
    CHECK(StreamIteratorNextID(key, &id, &field_count) == OK && id.ms == 3 && field_count == 1);
    CHECK(StreamIteratorNextField(key, NULL, &value) == OK && equals(value, "value"));
    CHECK(StreamIteratorDelete(key) == OK && StreamIteratorNextID(key, &id, NULL) == OK && id.ms == 2);
    CHECK(StreamIteratorStop(key) == OK && StreamTrimByLength(key, 0, 2) == 1);
    return ReplyWithSimpleString(ctx, "OK");
}

static void count_element(Key *key, String *name, String *value, void *count) { ++*(long long *)count; }

static void count_key_elements(Context *ctx, String *name, Key *key, void *count) {
    Cursor *cursor = ScanCursorCreate();
    while (ScanKey(key, cursor, count_element, count)) {}
    ScanCursorDestroy(cursor);
}

/* Counts the elements of all hashes, sets and sorted sets. */
static int count_all_elements(Context *ctx, String **argv, int argc) {
    long long count = 0;
    Cursor *cursor = ScanCursorCreate();
    while (Scan(ctx, cursor, count_key_elements, &count)) {}
    ScanCursorDestroy(cursor);
    return ReplyWithLongLong(ctx, count);
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    return init_module(ctx, "keys") || CreateCommand(ctx, "check.string", check_string, "write", 1, 1, 1)
        || CreateCommand(ctx, "check.list", check_list, "write", 1, 1, 1)
        || CreateCommand(ctx, "check.hash", check_hash, "write", 1, 1, 1)
        || CreateCommand(ctx, "check.zset", check_sorted_set, "write", 1, 1, 1)
        || CreateCommand(ctx, "check.stream", check_stream, "write", 1, 1, 1)
        || CreateCommand(ctx, "check.scan", count_all_elements, "readonly", 0, 0, 0);
}
