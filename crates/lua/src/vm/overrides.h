/* Connects the unmodified sources of Lua 5.1.5 to the Rust code in this directory. lua.h includes this file as
 * LUA_USER_H. In the source file that defines a replaced function, a macro renames that definition, so all other
 * files link to the Rust function of the original name. */

/* lstate.h needs these, and lua.h declares them only after this file. */
typedef LUA_NUMBER lua_Number;
typedef struct lua_Debug lua_Debug;
typedef void (*lua_Hook)(lua_State *, lua_Debug *);

#if defined(lmem_c) /* heap.rs */
#define luaM_realloc_ kvd_original_reallocate

#elif defined(lgc_c) /* collector.rs */
#define luaC_step kvd_original_collector_step
#include "lstate.h"
static void markroot(lua_State *);
static size_t propagateall(global_State *);
static void atomic(lua_State *);
static GCObject **sweeplist(lua_State *, GCObject **, lu_mem);
static void checkSizes(lua_State *);
void kvd_mark_objects(lua_State *state) {
    markroot(state);
    propagateall(G(state));
    atomic(state);
}
GCObject **kvd_sweep_object(lua_State *state, GCObject **link) { return sweeplist(state, link, 1); }
void kvd_shrink_buffers(lua_State *state) { checkSizes(state); }

#elif defined(lstring_c) /* strings.rs */
#define luaS_newlstr kvd_original_intern_string

#elif defined(lobject_c) /* strings.rs */
#define luaO_str2d kvd_original_parse_number

#elif defined(ltable_c) /* table.rs */
#include "lobject.h"
static const Node dummynode_;
const Node *const kvd_empty_node = &dummynode_;
static void rehash(lua_State *, Table *, const TValue *);
void kvd_rehash_table(lua_State *state, Table *table, const TValue *key) { rehash(state, table, key); }

#elif defined(lfunc_c) /* instructions.rs */
#define luaF_newproto kvd_original_create_prototype
#define luaF_freeproto kvd_original_free_prototype

#elif defined(ldebug_c) /* instructions.rs */
#include "ldebug.h"
int kvd_get_instruction_index(const Instruction *, const Proto *);
#undef pcRel
#define pcRel kvd_get_instruction_index

#elif defined(lvm_c) /* execute.rs and strings.rs */
#define luaV_execute kvd_original_execute
#include "lstate.h"
static void Arith(lua_State *, StkId, const TValue *, const TValue *, TMS);
static int lessequal(lua_State *, const TValue *, const TValue *);
void kvd_apply_arithmetic(lua_State *state, StkId result, const TValue *left, const TValue *right, int event) {
    Arith(state, result, left, right, (TMS)event);
}
int kvd_is_less_or_equal(lua_State *state, const TValue *left, const TValue *right) {
    return lessequal(state, left, right);
}
_Bool kvd_format_number(char *, lua_Number);
#undef lua_number2str
#define lua_number2str(text, number) (void)(kvd_format_number(text, number) || sprintf(text, LUA_NUMBER_FMT, number))

/* layout.rs asserts the same sizes. */
_Static_assert(sizeof(TValue) == 16 && sizeof(TString) == 24 && sizeof(Node) == 40 && sizeof(Table) == 64 &&
                   sizeof(Proto) == 120 && sizeof(UpVal) == 40 && sizeof(LClosure) == 48 && sizeof(CClosure) == 56 &&
                   sizeof(CallInfo) == 40 && sizeof(global_State) == 432 && sizeof(lua_State) == 184,
               "Lua's structs differ from those in layout.rs");
#endif
