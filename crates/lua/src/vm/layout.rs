//! The structs and internal functions of Lua 5.1.5. Each struct has the fields of the C struct that its comment
//! names, in the same order.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use mlua_sys::lua_CFunction;
pub use mlua_sys::{
    LUA_TBOOLEAN as BOOLEAN, LUA_TFUNCTION as FUNCTION, LUA_TNIL as NIL, LUA_TNUMBER as NUMBER,
    LUA_TSTRING as STRING, LUA_TTABLE as TABLE,
};

use super::SharedState;
use super::instructions::Instruction;

/// The tag of an [`Upvalue`].
pub const UPVALUE: c_int = 10;

/// Bits of [`Object::marks`].
pub const WHITE_MARKS: u8 = 0b11;
pub const BLACK_MARK: u8 = 1 << 2;
pub const FIXED_MARK: u8 = 1 << 5;

/// `TMS`
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Metamethod {
    Index = 0,
    NewIndex = 1,
    Add = 5,
    Subtract,
    Multiply,
    Divide,
    Modulo,
    Power,
    Negate,
}

/// `TValue`. The accessors of the payload require the matching tag.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TaggedValue {
    /// Lua initialises none of it for nil, and half of it for a boolean.
    pub payload: MaybeUninit<u64>,
    pub tag: c_int,
}

impl TaggedValue {
    pub const NIL: Self = Self::new(NIL, 0);

    #[inline(always)]
    pub const fn new(tag: c_int, payload: u64) -> Self {
        Self { payload: MaybeUninit::new(payload), tag }
    }

    #[inline(always)]
    pub fn from_boolean(boolean: bool) -> Self {
        Self::new(BOOLEAN, boolean.into())
    }

    #[inline(always)]
    pub fn from_number(number: f64) -> Self {
        Self::new(NUMBER, number.to_bits())
    }

    #[inline(always)]
    pub fn from_pointer<T>(tag: c_int, pointer: *mut T) -> Self {
        Self::new(tag, pointer.expose_provenance() as u64)
    }

    /// Copies the fields separately. One 16-byte load would stall after a store to either field.
    #[inline(always)]
    pub fn get(&self) -> Self {
        Self { payload: self.payload, tag: self.tag }
    }

    #[inline(always)]
    pub fn set(&mut self, value: Self) {
        self.payload = value.payload;
        self.tag = value.tag;
    }

    #[inline(always)]
    pub unsafe fn as_boolean(&self) -> bool {
        self.payload.as_ptr().cast::<c_int>().read() != 0
    }

    #[inline(always)]
    pub unsafe fn as_number(&self) -> f64 {
        f64::from_bits(self.payload.assume_init())
    }

    #[inline(always)]
    pub unsafe fn as_pointer<T>(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.payload.assume_init() as usize)
    }

    /// The caller keeps the string reachable for as long as it uses the result.
    #[inline(always)]
    pub unsafe fn as_bytes<'any>(&self) -> &'any [u8] {
        let string = self.as_pointer::<LuaString>();
        slice::from_raw_parts(string.add(1).cast(), (*string).len)
    }

    #[inline(always)]
    pub unsafe fn is_truthy(&self) -> bool {
        self.tag != NIL && (self.tag != BOOLEAN || self.as_boolean())
    }

    #[inline(always)]
    pub unsafe fn is_raw_equal(&self, other: &Self) -> bool {
        self.tag == other.tag
            && match self.tag {
                NUMBER => self.as_number() == other.as_number(),
                NIL => true,
                BOOLEAN => self.as_boolean() == other.as_boolean(),
                _ => self.payload.assume_init() == other.payload.assume_init(),
            }
    }

    /// Whether this is an object that the collector has not reached.
    #[inline(always)]
    pub unsafe fn is_white(&self) -> bool {
        self.tag >= STRING && (*self.as_pointer::<Object>()).marks & WHITE_MARKS != 0
    }
}

/// `GCheader`, whose fields begin every object.
#[repr(C)]
pub struct Object {
    pub next: *mut Object,
    pub tag: u8,
    pub marks: u8,
}

/// `TString`. The bytes and a NUL follow it.
#[repr(C)]
pub struct LuaString {
    pub next: *mut LuaString,
    pub tag: u8,
    pub marks: u8,
    pub keyword_index: u8,
    pub hash: u32,
    pub len: usize,
}

/// `Node`
#[repr(C)]
pub struct Node {
    pub value: TaggedValue,
    pub key: TaggedValue,
    pub next: *mut Node,
}

/// `Table`
#[repr(C)]
pub struct Table {
    next: *mut Object,
    tag: u8,
    pub marks: u8,
    /// A bit for each [`Metamethod`] that this table is known to lack.
    pub absent_metamethods: u8,
    pub node_count_log2: u8,
    pub metatable: *mut Table,
    pub array: *mut TaggedValue,
    pub nodes: *mut Node,
    /// All unused nodes are before this one.
    pub free_nodes_end: *mut Node,
    next_gray: *mut Object,
    pub array_len: u32,
}

/// `Proto`, followed by one more field.
#[repr(C)]
pub struct Prototype {
    header: Object,
    pub constants: *mut TaggedValue,
    pub bytecode: *const u32,
    pub children: *const *mut Prototype,
    debug_info: [*mut c_void; 4],
    upvalue_name_count: c_int,
    constant_count: c_int,
    pub instruction_count: c_int,
    other_counts_and_lines: [c_int; 5],
    next_gray: *mut Object,
    pub upvalue_count: u8,
    pub parameter_count: u8,
    pub vararg_flags: u8,
    pub register_count: u8,
    /// The decoded `bytecode`. It is null until the first call.
    pub instructions: *mut Instruction,
}

/// `UpVal`
#[repr(C)]
pub struct Upvalue {
    header: Object,
    pub location: *mut TaggedValue,
    pub closed_value: TaggedValue,
}

/// `LClosure` or `CClosure`, with the types of their last two fields.
#[repr(C)]
pub struct Closure<Code, Captured> {
    next: *mut Object,
    tag: u8,
    marks: u8,
    /// 0 for a [`LuaClosure`]. Lua stores 1 for a [`NativeClosure`], and treats any other value as 1.
    pub kind: u8,
    pub upvalue_count: u8,
    next_gray: *mut Object,
    pub environment: *mut Table,
    pub code: Code,
    upvalues: [Captured; 0],
}

pub type LuaClosure = Closure<*mut Prototype, *mut Upvalue>;
pub type NativeClosure = Closure<lua_CFunction, TaggedValue>;

impl<Code, Captured> Closure<Code, Captured> {
    pub const fn compute_size(upvalue_count: u8) -> usize {
        size_of::<Self>() + size_of::<Captured>() * upvalue_count as usize
    }

    #[inline(always)]
    pub unsafe fn locate_upvalue(closure: *mut Self, index: usize) -> *mut Captured {
        (&raw mut (*closure).upvalues).cast::<Captured>().add(index)
    }
}

/// `CallInfo`
#[repr(C)]
pub struct Frame {
    pub base: *mut TaggedValue,
    pub function: *mut TaggedValue,
    pub top: *mut TaggedValue,
    pub saved_pc: *mut Instruction,
    /// Negative if the caller takes all results.
    pub expected_result_count: c_int,
    pub tail_call_count: c_int,
}

/// `global_State`
#[repr(C)]
pub struct Global {
    pub string_buckets: *mut *mut LuaString,
    pub string_count: u32,
    pub string_bucket_count: u32,
    allocator: *mut c_void,
    pub shared: *const SharedState,
    pub current_white: u8,
    pub collector_phase: u8,
    string_sweep_index: c_int,
    pub first_object: *mut Object,
    collector_lists: [*mut Object; 5],
    buffer: [usize; 3],
    pub collector_threshold: usize,
    pub total_bytes: usize,
    pub live_bytes: usize,
    pub collector_debt: usize,
    collector_settings: [c_int; 2],
    panic_handler: *mut c_void,
    pub registry: TaggedValue,
    main_thread: *mut Thread,
    open_upvalues: Upvalue,
    pub metatables: [*mut Table; 9],
    pub metamethod_names: [*mut LuaString; 17],
}

/// `lua_State`
#[repr(C)]
pub struct Thread {
    header: Object,
    pub top: *mut TaggedValue,
    pub base: *mut TaggedValue,
    pub global: *mut Global,
    pub frame: *mut Frame,
    pub saved_pc: *mut Instruction,
    pub stack_end: *mut TaggedValue,
    pub stack: *mut TaggedValue,
    pub last_frame: *mut Frame,
    first_frame: *mut Frame,
    capacities: [c_int; 2],
    pub native_call_depth: u16,
    resume_depth: u16,
    hook_flags: [u8; 2],
    pub hook_interval: c_int,
    pub hook_countdown: c_int,
    hook: *mut c_void,
    environments: [TaggedValue; 2],
    /// Sorted by descending location.
    pub first_open_upvalue: *mut Upvalue,
    next_gray: *mut Object,
    error_jump: *mut c_void,
    pub error_handler_offset: isize,
}

// overrides.h asserts the same sizes.
const _: () = {
    assert!(cfg!(target_endian = "little") && size_of::<TaggedValue>() == 16 && size_of::<LuaString>() == 24);
    assert!(size_of::<Node>() == 40 && size_of::<Table>() == 64 && size_of::<Prototype>() == 120 + 8);
    assert!(size_of::<Upvalue>() == 40 && LuaClosure::compute_size(1) == 48);
    assert!(NativeClosure::compute_size(1) == 56 && size_of::<Frame>() == 40);
    assert!(size_of::<Global>() == 432 && size_of::<Thread>() == 184);
};

type Operand = *const TaggedValue;
pub type ProtectedFunction = unsafe extern "C-unwind" fn(*mut Thread, *mut c_void);

// C does not follow the pointer to `SharedState`.
#[allow(improper_ctypes)]
unsafe extern "C-unwind" {
    /// The only node of every table that has no hash part.
    pub static kvd_empty_node: *mut Node;

    pub fn kvd_apply_arithmetic(
        _: *mut Thread,
        result: *mut TaggedValue,
        _: Operand,
        _: Operand,
        _: Metamethod,
    );
    pub fn kvd_is_less_or_equal(_: *mut Thread, _: Operand, _: Operand) -> c_int;
    pub fn kvd_mark_objects(_: *mut Thread);
    pub fn kvd_original_collector_step(_: *mut Thread);
    pub fn kvd_original_create_prototype(_: *mut Thread) -> *mut Prototype;
    pub fn kvd_original_free_prototype(_: *mut Thread, _: *mut Prototype);
    pub fn kvd_original_parse_number(_: *const c_char, result: *mut f64) -> c_int;
    pub fn kvd_rehash_table(_: *mut Thread, _: *mut Table, new_key: Operand);
    pub fn kvd_shrink_buffers(_: *mut Thread);
    pub fn kvd_sweep_object(_: *mut Thread, link: *mut *mut Object) -> *mut *mut Object;

    pub fn luaC_barrierback(_: *mut Thread, _: *mut Table);
    pub fn luaC_barrierf(_: *mut Thread, owner: *mut Object, value: *mut Object);
    pub fn luaD_call(_: *mut Thread, function: *mut TaggedValue, result_count: c_int);
    pub fn luaD_callhook(_: *mut Thread, event: c_int, line: c_int);
    pub fn luaD_growstack(_: *mut Thread, count: c_int);
    pub fn luaD_pcall(
        _: *mut Thread,
        _: ProtectedFunction,
        _: *mut c_void,
        top: isize,
        handler: isize,
    ) -> c_int;
    pub fn luaD_precall(_: *mut Thread, function: *mut TaggedValue, result_count: c_int) -> c_int;
    pub fn luaD_throw(_: *mut Thread, status: c_int) -> !;
    pub fn luaF_close(_: *mut Thread, level: *mut TaggedValue);
    pub fn luaF_findupval(_: *mut Thread, location: *mut TaggedValue) -> *mut Upvalue;
    pub fn luaG_runerror(_: *mut Thread, format: *const c_char, ...) -> !;
    pub fn luaG_typeerror(_: *mut Thread, _: Operand, operation: *const c_char) -> !;
    pub fn luaH_getn(_: *mut Table) -> c_int;
    pub fn luaH_resizearray(_: *mut Thread, _: *mut Table, len: c_int);
    pub fn luaO_fb2int(encoded_size: c_int) -> c_int;
    pub fn luaS_resize(_: *mut Thread, bucket_count: c_int);
    pub fn luaV_concat(_: *mut Thread, count: c_int, last_register: c_int);
    pub fn luaV_equalval(_: *mut Thread, _: Operand, _: Operand) -> c_int;
    pub fn luaV_gettable(_: *mut Thread, table: Operand, key: Operand, result: *mut TaggedValue);
    pub fn luaV_lessthan(_: *mut Thread, _: Operand, _: Operand) -> c_int;
    pub fn luaV_settable(_: *mut Thread, table: Operand, key: Operand, value: Operand);
    pub fn luaV_tonumber(_: Operand, result: *mut TaggedValue) -> Operand;
}
