/* Users, permission checks and authentication. */

#include "api.h"

#define HANDLED 0
#define NOT_HANDLED 1
#define KEY_ACCESS (1 << 4)
#define KEY_UPDATE (1 << 5)
#define LOG_KEY 2

API(void *, CreateModuleUser, (const char *))
API(int, FreeModuleUser, (void *))
API(int, SetModuleUserACLString, (Context *, void *, const char *, String **))
API(String *, GetCurrentUserName, (Context *))
API(void *, GetModuleUserFromUserName, (String *))
API(void, SetContextUser, (Context *, void *))
API(int, ACLCheckCommandPermissions, (void *, String **, int))
API(int, ACLCheckKeyPermissions, (void *, String *, int))
API(int, ACLCheckKeyPrefixPermissions, (void *, String *, int))
API(int, ACLAddLogEntry, (Context *, void *, String *, int))
API(int, AuthenticateClientWithUser, (Context *, void *, void *, void *, uint64_t *))
API(void, RegisterAuthCallback, (Context *, void *))
API(String *, GetClientCertificate, (Context *, uint64_t))
API(unsigned long long, GetClientId, (Context *))
API(String *, CreateString, (Context *, const char *, size_t))
API(CallReply *, Call, (Context *, const char *, const char *, ...))
API(int, ReplyWithCallReply, (Context *, CallReply *))
API(void *, BlockClientOnAuth, (Context *, void *, void *))
API(int, UnblockClient, (void *, void *))
API(void *, GetBlockedClientPrivateData, (Context *))
API(void, AutoMemory, (Context *))

static void *guest, *blocked_login;
static long long logout_count;

static void count_logout(uint64_t client_id, void *data) { logout_count++; }

static int decide_login(Context *ctx, const char *token, String **error) {
    if (!strcmp(token, "valid")) {
        AuthenticateClientWithUser(ctx, guest, count_logout, NULL, NULL);
    } else if (!strcmp(token, "expired")) {
        *error = CreateString(ctx, "the token has expired", 21);
    } else if (strcmp(token, "undecided")) {
        return NOT_HANDLED;
    }
    return HANDLED;
}

static int finish_login(Context *ctx, String *name, String *password, String **error) {
    return decide_login(ctx, GetBlockedClientPrivateData(ctx), error);
}

static int check_token(Context *ctx, String *name, String *password, String **error) {
    if (strcmp(StringPtrLen(name, NULL), "remote")) return decide_login(ctx, StringPtrLen(password, NULL), error);
    blocked_login = BlockClientOnAuth(ctx, finish_login, NULL);
    return HANDLED;
}

/* USERS.FINISH token: decides the blocked login as if it had that token. Replies 0 if there is none. */
static int finish_command(Context *ctx, String **argv, int argc) {
    static char token[32];
    if (!blocked_login) return ReplyWithLongLong(ctx, 0);
    snprintf(token, sizeof token, "%s", StringPtrLen(argv[1], NULL));
    UnblockClient(blocked_login, token);
    blocked_login = NULL;
    return ReplyWithLongLong(ctx, 1);
}

static int rules_command(Context *ctx, String **argv, int argc) {
    String *error;
    AutoMemory(ctx);
    if (SetModuleUserACLString(ctx, guest, StringPtrLen(argv[1], NULL), &error)) return ReplyWithString(ctx, error);
    return ReplyWithSimpleString(ctx, "OK");
}

static int recreate_command(Context *ctx, String **argv, int argc) {
    FreeModuleUser(guest);
    guest = CreateModuleUser("guest");
    return ReplyWithSimpleString(ctx, "OK");
}

static int logouts_command(Context *ctx, String **argv, int argc) { return ReplyWithLongLong(ctx, logout_count); }

/* USERS.CHECK read|write|prefix key, or USERS.CHECK command args...: for the client's user. */
static int check_command(Context *ctx, String **argv, int argc) {
    const char *kind = StringPtrLen(argv[1], NULL);
    AutoMemory(ctx);
    void *user = GetModuleUserFromUserName(GetCurrentUserName(ctx));
    int status = !strcmp(kind, "command") ? ACLCheckCommandPermissions(user, argv + 2, argc - 2)
        : !strcmp(kind, "prefix") ? ACLCheckKeyPrefixPermissions(user, argv[2], KEY_ACCESS)
        : ACLCheckKeyPermissions(user, argv[2], strcmp(kind, "read") ? KEY_UPDATE : KEY_ACCESS);
    if (status != OK) ACLAddLogEntry(ctx, user, argv[2], LOG_KEY);
    FreeModuleUser(user);
    return ReplyWithLongLong(ctx, status == OK);
}

/* USERS.GET key: as the module's user. */
static int get_command(Context *ctx, String **argv, int argc) {
    AutoMemory(ctx);
    SetContextUser(ctx, guest);
    return ReplyWithCallReply(ctx, Call(ctx, "GET", "CEs", argv[1]));
}

static int certificate_command(Context *ctx, String **argv, int argc) {
    AutoMemory(ctx);
    String *certificate = GetClientCertificate(ctx, GetClientId(ctx));
    return certificate ? ReplyWithString(ctx, certificate) : ReplyWithNull(ctx);
}

int RedisModule_OnLoad(Context *ctx, String **argv, int argc) {
    if (init_module(ctx, "users")) return ERR;
    guest = CreateModuleUser("guest");
    RegisterAuthCallback(ctx, check_token);
    return CreateCommand(ctx, "users.rules", rules_command, "", 0, 0, 0)
        || CreateCommand(ctx, "users.finish", finish_command, "", 0, 0, 0)
        || CreateCommand(ctx, "users.recreate", recreate_command, "", 0, 0, 0)
        || CreateCommand(ctx, "users.logouts", logouts_command, "", 0, 0, 0)
        || CreateCommand(ctx, "users.check", check_command, "", 0, 0, 0)
        || CreateCommand(ctx, "users.get", get_command, "", 0, 0, 0)
        || CreateCommand(ctx, "users.certificate", certificate_command, "", 0, 0, 0);
}
