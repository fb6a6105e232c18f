/* A setting of each type, and access to the server's settings. */

#include "api.h"

#define IMMUTABLE 1
#define HIDDEN (1 << 4)
#define PROTECTED (1 << 5)
#define MEMORY (1 << 7)
#define BIT_FLAGS (1 << 8)
#define UNPREFIXED (1 << 9)

API(int, RegisterBoolConfig, (Context *, const char *, int, unsigned, void *, void *, void *, void *))
API(int, RegisterNumericConfig, (Context *, const char *, long long, unsigned, long long, long long, void *, void *, void *, void *))
API(int, RegisterStringConfig, (Context *, const char *, const char *, unsigned, void *, void *, void *, void *))
API(int, RegisterEnumConfig, (Context *, const char *, int, unsigned, const char **, const int *, int, void *, void *, void *, void *))
API(int, LoadConfigs, (Context *))
API(int, ConfigGetType, (const char *, int *))
API(int, ConfigGet, (Context *, const char *, String **))
API(int, ConfigSetNumeric, (Context *, const char *, long long, String **))
API(String *, CreateString, (Context *, const char *, size_t))
API(String *, HoldString, (Context *, String *))
API(void, FreeString, (Context *, String *))
API(void, AutoMemory, (Context *))

static int is_enabled, is_fixed, is_guarded, is_serial, colors;
static long long low, high, hidden, capacity;
static String *label;

static int get_int(const char *name, int *variable) { return *variable; }
static long long get_number(const char *name, long long *variable) { return *variable; }
static String *get_label(const char *name, void *data) { return label; }

static int set_int(const char *name, int value, int *variable, String **error) {
    *variable = value;
    return OK;
}

static int set_number(const char *name, long long value, long long *variable, String **error) {
    *variable = value;
    return OK;
}

static int set_label(const char *name, String *value, void *data, String **error) {
    if (!strcmp(StringPtrLen(value, NULL), "reserved")) {
        *error = CreateString(NULL, "the label is reserved", 21);
        return ERR;
    }
    if (label) FreeString(NULL, label);
    label = HoldString(NULL, value);
    return OK;
}

static int check_limits(Context *ctx, void *data, String **error) {
    if (low <= high) return OK;
    AutoMemory(ctx);
    *error = CreateString(ctx, "low exceeds high", 16);
    return ERR;
}

static int type_command(Context *ctx, String **argv, int argc) {
    int type;
    return ConfigGetType(StringPtrLen(argv[1], NULL), &type) == OK ? ReplyWithLongLong(ctx, type) : ReplyWithNull(ctx);
}

/* SETTINGS.SET name number: replies with the new text. */
static int set_command(Context *ctx, String **argv, int argc) {
    const char *name = StringPtrLen(argv[1], NULL);
    long long number;
    String *text = NULL;
    AutoMemory(ctx);
    StringToLongLong(argv[2], &number);
    if (ConfigSetNumeric(ctx, name, number, &text) == OK) ConfigGet(ctx, name, &text);
    return text ? ReplyWithString(ctx, text) : ReplyWithNull(ctx);
}

int RedisModule_OnUnload(Context *ctx) {
    FreeString(NULL, label);
    label = NULL;
    return OK;
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    const char *color_names[] = {"none", "red", "green", "blue"};
    const int color_bits[] = {0, 1, 2, 4};
    return init_module(ctx, "settings")
        || RegisterBoolConfig(ctx, "enabled", 1, 0, get_int, set_int, NULL, &is_enabled)
        || RegisterBoolConfig(ctx, "fixed", 0, IMMUTABLE, get_int, set_int, NULL, &is_fixed)
        || RegisterBoolConfig(ctx, "guarded", 0, PROTECTED, get_int, set_int, NULL, &is_guarded)
        || RegisterEnumConfig(ctx, "colors", 1, BIT_FLAGS, color_names, color_bits, 4, get_int, set_int, NULL, &colors)
        || RegisterNumericConfig(ctx, "low", 0, 0, -5, 5000, get_number, set_number, check_limits, &low)
        || RegisterNumericConfig(ctx, "limit-high|limit-top", 1024, MEMORY | UNPREFIXED, 0, 1 << 20, get_number, set_number, check_limits, &high)
        || RegisterNumericConfig(ctx, "hidden", 7, HIDDEN, 0, 9, get_number, set_number, NULL, &hidden)
        || RegisterNumericConfig(ctx, "maxmemory", 0, UNPREFIXED, 0, 9, get_number, set_number, NULL, &hidden) != ERR
        || RegisterBoolConfig(ctx, "vset-force-single-threaded-execution", 0, UNPREFIXED, get_int, set_int, NULL, &is_serial)
        || RegisterNumericConfig(ctx, "bf-initial-size", 5, UNPREFIXED, 0, 9, get_number, set_number, NULL, &capacity)
        || RegisterStringConfig(ctx, "label", "none", 0, get_label, set_label, NULL, NULL)
        || LoadConfigs(ctx)
        || CreateCommand(ctx, "settings.type", type_command, "", 0, 0, 0)
        || CreateCommand(ctx, "settings.set", set_command, "", 0, 0, 0);
}
