/* A dictionary, whose size is in INFO. */

#include "api.h"

API(void *, CreateDict, (Context *))
API(uint64_t, DictSize, (void *))
API(int, DictSet, (void *, String *, void *))
API(int, DictDelC, (void *, const char *, size_t, void *))
API(void *, DictIteratorStart, (void *, const char *, String *))
API(int, DictIteratorReseekC, (void *, const char *, const char *, size_t))
API(int, DictCompare, (void *, const char *, String *))
API(char *, DictNextC, (void *, size_t *, void **))
API(char *, DictPrevC, (void *, size_t *, void **))
API(void, DictIteratorStop, (void *))
API(int, RegisterInfoFunc, (Context *, void *))
API(int, InfoAddSection, (void *, const char *))
API(int, InfoBeginDictField, (void *, const char *))
API(int, InfoAddFieldULongLong, (void *, const char *, unsigned long long))
API(int, InfoAddFieldDouble, (void *, const char *, double))
API(int, InfoAddFieldCString, (void *, const char *, const char *))
API(void *, GetServerInfo, (Context *, const char *))
API(long long, ServerInfoGetFieldSigned, (void *, const char *, int *))
API(void, AutoMemory, (Context *))

static void *dictionary;

static int add_command(Context *ctx, String **argv, int argc) {
    int added_count = 0;
    for (int index = 1; index < argc; index++) added_count += DictSet(dictionary, argv[index], NULL) == OK;
    return ReplyWithLongLong(ctx, added_count);
}

/* WORDS.LIST operator key: the keys from there on, descending for `<`, `<=` and `$`. */
static int list_command(Context *ctx, String **argv, int argc) {
    const char *operator = StringPtrLen(argv[1], NULL);
    void *iterator = DictIteratorStart(dictionary, operator, argv[2]);
    char text[256] = "keys:", *key;
    size_t len;
    while ((key = (strchr("<$", *operator) ? DictPrevC : DictNextC)(iterator, &len, NULL))) {
        sprintf(text + strlen(text), "%.*s,", (int)len, key);
    }
    DictIteratorStop(iterator);
    return ReplyWithSimpleString(ctx, text);
}

/* WORDS.REMOVE first last: deletes during the iteration. */
static int remove_command(Context *ctx, String **argv, int argc) {
    void *iterator = DictIteratorStart(dictionary, ">=", argv[1]);
    char *key;
    size_t len;
    while ((key = DictNextC(iterator, &len, NULL)) && DictCompare(iterator, "<=", argv[2]) == OK) {
        DictDelC(dictionary, key, len, NULL);
        DictIteratorReseekC(iterator, ">", key, len);
    }
    DictIteratorStop(iterator);
    return ReplyWithLongLong(ctx, DictSize(dictionary));
}

/* WORDS.FIELD section name */
static int field_command(Context *ctx, String **argv, int argc) {
    int status;
    AutoMemory(ctx);
    void *info = GetServerInfo(ctx, StringPtrLen(argv[1], NULL));
    long long number = ServerInfoGetFieldSigned(info, StringPtrLen(argv[2], NULL), &status);
    return status == OK ? ReplyWithLongLong(ctx, number) : ReplyWithNull(ctx);
}

static void write_info(void *info, int is_crash_report) {
    InfoAddSection(info, NULL);
    InfoAddFieldULongLong(info, "count", DictSize(dictionary));
    InfoAddSection(info, "details");
    InfoAddFieldCString(info, "note", "x\r\nrole:forged");
    InfoBeginDictField(info, "a:b");
    InfoAddFieldDouble(info, "ratio", 0.5);
    InfoAddFieldCString(info, "unit", "kb");
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    if (init_module(ctx, "words")) return ERR;
    dictionary = CreateDict(NULL);
    return RegisterInfoFunc(ctx, write_info)
        || CreateCommand(ctx, "words.add", add_command, "", 0, 0, 0)
        || CreateCommand(ctx, "words.list", list_command, "", 0, 0, 0)
        || CreateCommand(ctx, "words.remove", remove_command, "", 0, 0, 0)
        || CreateCommand(ctx, "words.field", field_command, "", 0, 0, 0);
}
