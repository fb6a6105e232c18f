/* Replaces the built-in Bloom filters, as RedisBloom does. It keeps only a filter's item count. */

#include "api.h"

typedef struct Key Key;
typedef struct Type Type;
typedef struct Io Io;

/* Version 1 of the type's callbacks. */
typedef struct {
    uint64_t version;
    void *load, *save, *rewrite, *estimate_memory, *digest, *free;
} TypeMethods;

API(void *, Alloc, (size_t))
API(void, Free, (void *))
API(int, AddACLCategory, (Context *, const char *))
API(Type *, CreateDataType, (Context *, const char *name, int version, TypeMethods *))
API(void, AutoMemory, (Context *))
API(Key *, OpenKey, (Context *, String *, int mode))
API(void *, ModuleTypeGetValue, (Key *))
API(uint64_t, LoadUnsigned, (Io *))
API(double, LoadDouble, (Io *))
API(char *, LoadStringBuffer, (Io *, size_t *))

/* Skips one field for each letter of `tags`: an integer, a double or a string. */
static void skip_fields(Io *io, const char *tags) {
    for (; *tags; tags++) {
        if (*tags == 'i') LoadUnsigned(io);
        if (*tags == 'd') LoadDouble(io);
        if (*tags == 's') Free(LoadStringBuffer(io, NULL));
    }
}

static void *load_filter(Io *io, int version) {
    long long *item_count = Alloc(sizeof *item_count);
    *item_count = LoadUnsigned(io);
    uint64_t layer_count = LoadUnsigned(io);
    skip_fields(io, "ii");
    while (layer_count-- > 0) skip_fields(io, "ididiisi");
    return item_count;
}

/* The count is negated, to tell this command from the built-in one. */
static int get_item_count(Context *ctx, String **argv, int argc) {
    AutoMemory(ctx);
    long long *item_count = ModuleTypeGetValue(OpenKey(ctx, argv[1], 1));
    return item_count ? ReplyWithLongLong(ctx, -*item_count) : ReplyWithNull(ctx);
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    if (init_module(ctx, "filters") != OK) return ERR;
    TypeMethods methods = {.version = 1, .load = load_filter, .free = Free};
    return AddACLCategory(ctx, "bloom") || !CreateDataType(ctx, "MBbloom--", 4, &methods)
        || CreateCommand(ctx, "bf.card", get_item_count, "readonly", 1, 1, 1);
}
