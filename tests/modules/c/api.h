/* The declarations that the tests' modules share. Each module declares its other functions with API. */

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define OK 0
#define ERR 1

typedef struct Context Context;
typedef struct String String;
typedef struct CallReply CallReply;
typedef int (*CommandFunction)(Context *ctx, String **argv, int argc);

#ifndef API_PREFIX
#define API_PREFIX "RedisModule_"
#endif

static struct {
    const char *name;
    void *pointer;
} requested_functions[256];
static int requested_function_count;

/* Declares the function pointer `Name`, which init_module resolves. */
#define API(result, Name, parameters)                                              \
    static result(*Name) parameters;                                               \
    __attribute__((constructor)) static void request_##Name(void) {                \
        requested_functions[requested_function_count].name = API_PREFIX #Name;     \
        requested_functions[requested_function_count++].pointer = (void *)&Name;   \
    }

API(void, SetModuleAttribs, (Context *, const char *name, int version, int api_version))
API(int, IsModuleNameBusy, (const char *name))
API(int, CreateCommand, (Context *, const char *name, CommandFunction, const char *flags, int first_key, int last_key, int key_step))
API(const char *, StringPtrLen, (const String *, size_t *len))
API(int, StringToLongLong, (const String *, long long *))
API(int, WrongArity, (Context *))
API(int, ReplyWithLongLong, (Context *, long long))
API(int, ReplyWithSimpleString, (Context *, const char *))
API(int, ReplyWithError, (Context *, const char *))
API(int, ReplyWithString, (Context *, String *))
API(int, ReplyWithNull, (Context *))

/* Resolves the declared functions, and declares the module. It fails if a function is missing. */
static int init_module(Context *ctx, const char *name) {
    int (*get_api)(const char *, void *) = *(int (**)(const char *, void *))ctx;
    for (int index = 0; index < requested_function_count; index++) {
        if (get_api(requested_functions[index].name, requested_functions[index].pointer) != OK) {
            fprintf(stderr, "the server lacks %s\n", requested_functions[index].name);
            return ERR;
        }
    }
    if (IsModuleNameBusy(name)) return ERR;
    SetModuleAttribs(ctx, name, 1, 1);
    return OK;
}
