//! Decodes Lua's bytecode into instructions that are specialised for the kinds of their operands.
//!
//! Instruction N is the decoded form of bytecode word N, so Lua still finds line numbers and the names of
//! variables for its error messages in the bytecode.
//!
//! Safety: the bytecode comes from Lua's compiler, because scripts cannot load any other.

use std::ffi::c_int;
use std::mem::offset_of;
use std::{ptr, slice};

use super::heap::{allocate_block, free_block, round_size};
use super::layout::*;
use super::table::to_zero_based_index;

/// Set in an operand that is an offset into the constants rather than the registers.
pub const CONSTANT_FLAG: u16 = 1;
const VALUE_SIZE: u16 = size_of::<TaggedValue>() as u16;
const ITEMS_PER_SET_LIST: u64 = 50;

/// In a name, `Number` is a constant in `immediate`, on the side of the operator where the word appears.
/// `Field` is a constant string there, and `Item` a zero-based array index.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Operation {
    Move,
    LoadConstant,
    LoadBooleanAndSkip,
    LoadNil,
    GetUpvalue,
    SetUpvalue,
    GetGlobal,
    /// A `GetGlobal` that `globals.rs` has resolved. If B is 1, it includes the next `GetField`.
    LoadSlot,
    SetGlobal,
    GetField,
    GetItem,
    GetIndex,
    /// The key is nil or a boolean.
    GetConstantKey,
    SetField,
    SetIndex,
    GetMethodField,
    /// A `GetMethodField` that `globals.rs` has resolved for strings.
    GetStringMethod,
    GetMethodIndex,
    NewTable,
    SetList,
    Add,
    AddNumber,
    NumberAdd,
    Subtract,
    SubtractNumber,
    NumberSubtract,
    Multiply,
    MultiplyNumber,
    NumberMultiply,
    Divide,
    DivideNumber,
    NumberDivide,
    Modulo,
    ModuloNumber,
    NumberModulo,
    /// Any other arithmetic, with a [`Metamethod`] in `immediate`.
    Arithmetic,
    Negate,
    Not,
    Length,
    Concatenate,
    JumpForward,
    JumpBackward,
    Equal,
    EqualNumber,
    EqualString,
    Less,
    /// The operands include a constant that is not in `immediate`.
    LessConstant,
    LessNumber,
    NumberLess,
    LessOrEqual,
    LessOrEqualConstant,
    LessOrEqualNumber,
    NumberLessOrEqual,
    Test,
    TestAndSet,
    Call,
    TailCall,
    Return,
    ReturnOne,
    ForPrepare,
    ForLoop,
    IteratorLoop,
    Close,
    Closure,
    Vararg,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    pub operation: Operation,
    /// A comparison or test jumps if it has this result.
    pub jump_condition: bool,
    /// Lua's operands A, B and C. A register or constant is given as a byte offset.
    pub a: u16,
    pub b: u16,
    pub c: u16,
    pub immediate: u64,
}

/// The fields of a bytecode word.
#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn opcode(self) -> u32 {
        self.0 & 63
    }

    fn a(self) -> u16 {
        (self.0 >> 6 & 255) as u16
    }

    fn b(self) -> u16 {
        (self.0 >> 23) as u16
    }

    fn c(self) -> u16 {
        (self.0 >> 14 & 511) as u16
    }

    fn wide_operand(self) -> usize {
        (self.0 >> 14) as usize
    }

    /// In instructions, from the next one.
    fn jump_distance(self) -> i64 {
        self.wide_operand() as i64 - ((1 << 17) - 1)
    }
}

/// Returns the first instruction of `prototype`, which is decoded on the first call. May raise a memory error.
#[inline(always)]
pub unsafe fn get_instructions(lua: *mut Thread, prototype: *mut Prototype) -> *mut Instruction {
    if (*prototype).instructions.is_null() {
        decode_prototype(lua, prototype);
    }
    (*prototype).instructions
}

#[cold]
unsafe fn decode_prototype(lua: *mut Thread, prototype: *mut Prototype) {
    let bytecode = slice::from_raw_parts((*prototype).bytecode, (*prototype).instruction_count as usize);
    let instructions = allocate_block::<Instruction>(lua, bytecode.len() * size_of::<Instruction>());
    let mut index = 0;
    while let Some(&word) = bytecode.get(index) {
        let next_word = Word(bytecode.get(index + 1).copied().unwrap_or(0));
        let instruction = decode_word(Word(word), next_word, (*prototype).constants);
        instructions.add(index).write(instruction);
        let is_next_word_data = instruction.operation == Operation::SetList && instruction.c == 0;
        index += 1 + usize::from(is_next_word_data);
    }
    (*prototype).instructions = instructions;
}

unsafe fn decode_word(word: Word, next_word: Word, constants: *const TaggedValue) -> Instruction {
    use Operation::*;
    let to_offset =
        |operand: u16| (operand & 255) * VALUE_SIZE + if operand > 255 { CONSTANT_FLAG } else { 0 };
    let get_constant = |operand: u16, tag: c_int| {
        let constant = (operand > 255).then(|| *constants.add(usize::from(operand & 255)));
        constant.filter(|constant| constant.tag == tag).map(|constant| constant.payload.assume_init())
    };
    let is_register = |operand: u16| operand <= 255;
    let (a, b, c) = (to_offset(word.a()), to_offset(word.b()), to_offset(word.c()));
    let make = |operation, immediate| Instruction { operation, jump_condition: false, a, b, c, immediate };
    // For an operation whose B and C are counts or indexes.
    let make_counted = |operation| Instruction { b: word.b(), c: word.c(), ..make(operation, 0) };
    let make_constant = |operation, value: TaggedValue| Instruction {
        c: value.tag as u16,
        ..make(operation, if value.tag == NIL { 0 } else { value.payload.assume_init() })
    };
    let get_wide_constant = || match *constants.add(word.wide_operand()) {
        constant if constant.tag == BOOLEAN => TaggedValue::from_boolean(constant.as_boolean()),
        constant => constant,
    };
    // B is the cost of an iteration, for the hook's countdown.
    let make_jump = |operation| Instruction {
        b: word.jump_distance().unsigned_abs().min(u16::MAX.into()) as u16,
        ..make(operation, (word.jump_distance() * size_of::<Instruction>() as i64) as u64)
    };
    let specialise = |[registers, number_right, number_left]: [Operation; 3]| match (
        get_constant(word.b(), NUMBER),
        get_constant(word.c(), NUMBER),
    ) {
        (_, Some(number)) if is_register(word.b()) => Some(make(number_right, number)),
        (Some(number), _) if is_register(word.c()) => Some(make(number_left, number)),
        _ => (is_register(word.b()) && is_register(word.c())).then(|| make(registers, 0)),
    };
    let make_arithmetic = |variants, metamethod: Metamethod| {
        specialise(variants).unwrap_or(make(Arithmetic, metamethod as u64))
    };
    // A comparison or test is followed by a jump. This is the offset from the comparison to the instruction
    // before the jump's target, or 0 if the jump itself must run.
    let branch_offset = match next_word.jump_distance() {
        distance @ 0..4000 => (distance as u16 + 1) * size_of::<Instruction>() as u16,
        _ => 0,
    };
    let make_comparison =
        |instruction| Instruction { a: branch_offset, jump_condition: word.a() != 0, ..instruction };
    let make_ordering =
        |variants, fallback| make_comparison(specialise(variants).unwrap_or(make(fallback, 0)));
    let make_test =
        |operation| Instruction { c: branch_offset, jump_condition: word.c() != 0, ..make(operation, 0) };
    let select_by_key = |key: u16, field_operation, index_operation| match get_constant(key, STRING) {
        Some(name) => make(field_operation, name),
        None => make(index_operation, 0),
    };
    // The opcodes are in the order of lopcodes.h.
    match word.opcode() {
        0 => make(Move, 0),
        1 => make_constant(LoadConstant, get_wide_constant()),
        2 if word.c() == 0 => make_constant(LoadConstant, TaggedValue::from_boolean(word.b() != 0)),
        2 => make(LoadBooleanAndSkip, word.b().into()),
        3 => make(LoadNil, 0),
        4 => make_counted(GetUpvalue),
        5 => make_constant(GetGlobal, get_wide_constant()),
        6 => match get_constant(word.c(), NUMBER) {
            Some(number) => make(GetItem, to_zero_based_index(f64::from_bits(number)) as u64),
            None => select_by_key(
                word.c(),
                GetField,
                if is_register(word.c()) { GetIndex } else { GetConstantKey },
            ),
        },
        7 => make_constant(SetGlobal, get_wide_constant()),
        8 => make_counted(SetUpvalue),
        9 => select_by_key(word.b(), SetField, SetIndex),
        10 => {
            let [array_len, field_count] = [word.b(), word.c()].map(|size| luaO_fb2int(size.into()) as u64);
            make(NewTable, array_len << 32 | field_count)
        }
        11 => select_by_key(word.c(), GetMethodField, GetMethodIndex),
        12 => make_arithmetic([Add, AddNumber, NumberAdd], Metamethod::Add),
        13 => make_arithmetic([Subtract, SubtractNumber, NumberSubtract], Metamethod::Subtract),
        14 => make_arithmetic([Multiply, MultiplyNumber, NumberMultiply], Metamethod::Multiply),
        15 => make_arithmetic([Divide, DivideNumber, NumberDivide], Metamethod::Divide),
        16 => make_arithmetic([Modulo, ModuloNumber, NumberModulo], Metamethod::Modulo),
        17 => make(Arithmetic, Metamethod::Power as u64),
        18 => Instruction { c: b, ..make(Negate, 0) },
        19 => make(Not, 0),
        20 => make(Length, 0),
        21 => make(Concatenate, 0),
        22 => make_jump(if word.jump_distance() < 0 { JumpBackward } else { JumpForward }),
        23 => make_comparison(match (get_constant(word.c(), NUMBER), get_constant(word.c(), STRING)) {
            (Some(number), _) if is_register(word.b()) => make(EqualNumber, number),
            (_, Some(string)) if is_register(word.b()) => make(EqualString, string),
            _ => make(Equal, 0),
        }),
        24 => make_ordering([Less, LessNumber, NumberLess], LessConstant),
        25 => make_ordering([LessOrEqual, LessOrEqualNumber, NumberLessOrEqual], LessOrEqualConstant),
        26 => make_test(Test),
        27 => make_test(TestAndSet),
        28 => make_counted(Call),
        29 => make_counted(TailCall),
        30 if word.b() == 2 => make(ReturnOne, 0),
        30 => make_counted(Return),
        31 => make_jump(ForLoop),
        32 => make_jump(ForPrepare),
        33 => make_counted(IteratorLoop),
        34 => {
            let batch_number = if word.c() == 0 { next_word.0 } else { word.c().into() };
            Instruction {
                immediate: u64::from(batch_number - 1) * ITEMS_PER_SET_LIST,
                ..make_counted(SetList)
            }
        }
        35 => make(Close, 0),
        36 => make(Closure, word.wide_operand() as u64),
        37 => make_counted(Vararg),
        opcode => unreachable!("Lua's compiler emitted the unknown opcode {opcode}"),
    }
}

// Lua allocates a prototype without the last field, which fits in the rest of the block.
const _: () = assert!(round_size(offset_of!(Prototype, instructions)) >= size_of::<Prototype>());

#[unsafe(export_name = "luaF_newproto")]
unsafe extern "C-unwind" fn create_prototype(lua: *mut Thread) -> *mut Prototype {
    let prototype = kvd_original_create_prototype(lua);
    (*prototype).instructions = ptr::null_mut();
    prototype
}

#[unsafe(export_name = "luaF_freeproto")]
unsafe extern "C-unwind" fn free_prototype(lua: *mut Thread, prototype: *mut Prototype) {
    if !(*prototype).instructions.is_null() {
        let size = (*prototype).instruction_count as usize * size_of::<Instruction>();
        free_block((*lua).global, (*prototype).instructions, size);
    }
    kvd_original_free_prototype(lua, prototype);
}

/// Returns the index of the instruction at `pc`, or -1 if the function has not started.
#[unsafe(no_mangle)]
unsafe extern "C" fn kvd_get_instruction_index(pc: *const Instruction, prototype: *const Prototype) -> c_int {
    let index = pc.addr().wrapping_sub((*prototype).instructions.addr()) / size_of::<Instruction>();
    if index < (*prototype).instruction_count as usize { index as c_int } else { -1 }
}
