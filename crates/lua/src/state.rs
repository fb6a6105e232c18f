//! The interpreter's state on the Rust side, and the limits that every native function enforces.

use std::mem;
use std::sync::mpsc::{Receiver, Sender, channel};

use kvd_resp::{OwnedArgs, Protocol};

use crate::StopReason;
use crate::arguments::NativeResult;
use crate::libs::{json, random};
use crate::registration::Function;
use crate::vm::{NativeExit, Slot, Stack};

/// Half of a Rust thread's default stack. The other half is for the server and Lua's standard library.
const NATIVE_STACK_LIMIT: usize = 1 << 20;
const TICKS_PER_POLL: u32 = 1024;
/// A larger buffer is not retained for the next call.
pub const MAX_RETAINED_BUFFER_BYTES: usize = 64 * 1024;

/// An error that a native function raises in Lua.
#[derive(Debug)]
pub enum LuaError {
    /// A string, prefixed with the caller's position.
    Message(String),
    /// A string without a prefix.
    Unprefixed(&'static str),
    /// An error about the argument in this slot.
    Argument(Slot, String),
    /// An error reply, raised as `{err = text}`.
    Reply(&'static str),
    /// The value on top of the stack.
    Thrown,
    /// The value on top of the stack, for which the error handler has already run.
    Propagated,
}

impl LuaError {
    pub fn from_message(text: impl Into<String>) -> Self {
        Self::Message(text.into())
    }

    pub fn for_argument(slot: Slot, text: impl Into<String>) -> Self {
        Self::Argument(slot, text.into())
    }
}

/// The registry entries that have fixed indexes.
#[derive(Clone, Copy)]
pub enum RegistrySlot {
    ErrorHandler = 1,
    /// Maps each read-only proxy to its original table.
    ProxyTargets,
    Globals,
    /// The globals that are visible while a library loads.
    LoadingGlobals,
    /// The metatable whose `__index` is `Globals` or `LoadingGlobals`.
    GlobalsMetatable,
    StandardNext,
    ProxyAwareNext,
    /// The index of the first [`InternedKey`].
    FirstInternedKey,
}

/// Frequently used table keys, which are stored in the registry to avoid hashing them again.
#[derive(Clone, Copy)]
pub enum InternedKey {
    Keys,
    Argv,
    Err,
    Ok,
    Double,
    BigNumber,
    Verbatim,
    Map,
    Set,
    /// Marks an error table that came from a command, and so is already counted in the error statistics.
    Counted,
}

impl InternedKey {
    pub const STRINGS: [&str; 10] = [
        "KEYS",
        "ARGV",
        "err",
        "ok",
        "double",
        "big_number",
        "verbatim_string",
        "map",
        "set",
        "ignore_error_stats_update",
    ];
}

impl From<RegistrySlot> for i32 {
    fn from(slot: RegistrySlot) -> i32 {
        slot as i32
    }
}

impl From<InternedKey> for i32 {
    fn from(name: InternedKey) -> i32 {
        RegistrySlot::FirstInternedKey as i32 + name as i32
    }
}

/// A handle that keeps a function alive in its interpreter. After it is dropped, the interpreter may free the
/// function.
#[derive(Debug)]
pub struct CompiledFunction {
    id: CompiledId,
    drop_sender: Sender<CompiledId>,
}

/// Identifies a [`CompiledFunction`] until that is dropped.
#[derive(Debug, Clone, Copy)]
pub struct CompiledId(pub(crate) i32);

impl CompiledFunction {
    /// The identifier for [`crate::Call::code`].
    pub fn id(&self) -> CompiledId {
        self.id
    }
}

impl Drop for CompiledFunction {
    fn drop(&mut self) {
        // Sending fails only if the interpreter, and with it the function, has been dropped.
        let _ = self.drop_sender.send(self.id);
    }
}

/// State that is reset for each run, so that one script's settings cannot affect another.
#[derive(Default)]
pub struct RunState {
    /// The protocol version of the replies to `redis.call`.
    pub protocol: Protocol,
    pub json: json::Settings,
    pub seeded_rng: Option<random::Lrand48>,
    /// If set, the script terminates with this error, even if it catches errors.
    pub stop_reason: Option<StopReason>,
    /// The chunk name and line of the uncaught error.
    pub error_position: Option<String>,
}

pub struct State {
    pub run: RunState,
    pub rng: random::Lrand48,
    /// Buffers for `redis.call`, kept to save allocations.
    pub request_buffer: OwnedArgs,
    pub reply_buffer: Vec<u8>,
    /// The strings that native functions are building, the innermost last. They share one memory limit.
    output_buffer: Vec<u8>,
    /// The functions of the library that is loading.
    pub registered_functions: Option<Vec<Function>>,
    tick_count: u32,
    drop_sender: Sender<CompiledId>,
    drop_receiver: Receiver<CompiledId>,
    free_ids: Vec<CompiledId>,
    last_id: i32,
}

impl State {
    pub fn new(seed: u64) -> Self {
        let (drop_sender, drop_receiver) = channel();
        Self {
            run: RunState::default(),
            rng: random::Lrand48::new(seed),
            request_buffer: OwnedArgs::default(),
            reply_buffer: Vec::new(),
            output_buffer: Vec::new(),
            registered_functions: None,
            tick_count: 0,
            drop_sender,
            drop_receiver,
            free_ids: Vec::new(),
            last_id: RegistrySlot::FirstInternedKey as i32 + InternedKey::STRINGS.len() as i32,
        }
    }
}

impl Stack<'_> {
    #[inline]
    pub fn check_stopped(&mut self) -> Result<(), LuaError> {
        self.state().run.stop_reason.map_or(Ok(()), |reason| Err(LuaError::Reply(reason.to_reply_text())))
    }

    /// Polls the host, which may terminate the script.
    pub fn poll(&mut self) -> Result<(), LuaError> {
        self.check_stopped()?;
        self.state().run.stop_reason = self.host().poll().err();
        self.check_stopped()
    }

    /// Terminates the script if its live values approach the memory limit.
    #[inline]
    pub fn check_memory(&mut self) -> Result<(), LuaError> {
        if self.used_memory() <= self.memory_limit() { Ok(()) } else { self.reclaim_memory() }
    }

    #[cold]
    fn reclaim_memory(&mut self) -> Result<(), LuaError> {
        self.check_stopped()?;
        self.collect_garbage();
        // Without a margin, a script near the limit would trigger a full collection at every step.
        if self.used_memory() > self.memory_limit() / 8 * 7 {
            self.state().run.stop_reason = Some(StopReason::OutOfMemory);
        }
        self.check_stopped()
    }

    /// Call this in each iteration of a native loop, because the instruction hook does not run there.
    #[inline]
    pub fn tick(&mut self) -> Result<(), LuaError> {
        let state = self.state();
        state.tick_count = state.tick_count.wrapping_add(1);
        if state.tick_count.is_multiple_of(TICKS_PER_POLL) {
            self.poll()?;
        }
        self.check_memory()
    }

    /// Whether both the Lua stack and the thread's stack have space for another level of recursion.
    #[inline]
    pub fn can_recurse(&mut self) -> bool {
        self.measure_native_stack() < NATIVE_STACK_LIMIT && self.reserve(8)
    }

    /// Applies the memory limit to a buffer of `bytes` outside the Lua heap.
    #[inline]
    pub fn check_size(&self, bytes: usize) -> Result<(), LuaError> {
        if bytes <= self.memory_limit() { Ok(()) } else { Err(LuaError::Unprefixed("not enough memory")) }
    }

    /// Checks the size of an encoder's `output` with `additional` more bytes, and reserves them.
    #[inline]
    pub fn reserve_output(&self, output: &mut Vec<u8>, additional: usize) -> Result<(), LuaError> {
        /// For the numbers and punctuation that are written before the next call.
        const MARGIN_LEN: usize = 64;
        self.check_size(output.len() + additional)?;
        kvd_resp::try_reserve_within(output, additional + MARGIN_LEN, self.memory_limit())
            .map_err(|_| LuaError::Unprefixed("not enough memory"))
    }

    #[inline]
    pub fn append_output(&self, output: &mut Vec<u8>, bytes: &[u8]) -> Result<(), LuaError> {
        if bytes.len() > output.capacity() - output.len() {
            self.reserve_output(output, bytes.len())?;
        }
        output.extend_from_slice(bytes);
        Ok(())
    }

    /// Calls `build` with a buffer. If it returns [`NativeExit::Return`], pushes what it has appended.
    #[inline]
    pub fn build_string(
        &mut self,
        build: impl FnOnce(&mut Self, &mut Vec<u8>) -> NativeResult,
    ) -> NativeResult {
        let mut output = mem::take(&mut self.state().output_buffer);
        let start = output.len();
        let result = build(self, &mut output);
        if let Ok(NativeExit::Return(_)) = result {
            self.push_string(&output[start..]);
        }
        output.truncate(start);
        if start > 0 || output.capacity() <= MAX_RETAINED_BUFFER_BYTES {
            self.state().output_buffer = output;
        }
        result
    }

    /// Lets the script code that `operation` runs build its strings after those in `output`.
    #[inline]
    pub fn lend_output<T>(&mut self, output: &mut Vec<u8>, operation: impl FnOnce(&mut Self) -> T) -> T {
        mem::swap(output, &mut self.state().output_buffer);
        let result = operation(self);
        mem::swap(output, &mut self.state().output_buffer);
        result
    }

    /// Pushes the value to raise. Returns the slot of the invalid argument, if any.
    pub fn push_error(&mut self, error: LuaError) -> Option<Slot> {
        match error {
            LuaError::Message(text) => self.push_with_position(text.as_bytes()),
            LuaError::Unprefixed(text) => self.push_string(text),
            LuaError::Argument(slot, text) => {
                self.push_string(text);
                return Some(slot);
            }
            LuaError::Reply(text) => {
                if self.push_wrapped(InternedKey::Err, |stack| stack.push_string(text)).is_err() {
                    self.push_string(text);
                }
            }
            LuaError::Thrown | LuaError::Propagated => {}
        }
        None
    }

    /// Pushes a table with the one field `name`, whose value `push_value` pushes.
    #[inline]
    pub fn push_wrapped(
        &mut self,
        name: InternedKey,
        push_value: impl FnOnce(&mut Self),
    ) -> Result<Slot, LuaError> {
        let table = self.push_table(0, 1);
        self.push_from_registry(name);
        push_value(self);
        self.raw_set(table).map(|()| table)
    }

    /// Pops a value into `table[name]`.
    pub fn set_field(&mut self, table: Slot, name: &str) -> Result<(), LuaError> {
        self.push_string(name);
        self.insert(self.top() - 1);
        self.raw_set(table)
    }

    pub fn push_field(&mut self, table: Slot, name: &str) -> Slot {
        self.push_string(name);
        self.raw_get(table);
        self.top()
    }

    pub fn count_pairs(&mut self, table: Slot) -> Result<usize, LuaError> {
        let mut pair_count = 0;
        self.for_each_pair(table, |_, _, _| {
            pair_count += 1;
            Ok(true)
        })?;
        Ok(pair_count)
    }

    /// Pops a function into the registry.
    pub fn register_compiled(&mut self) -> Result<CompiledFunction, LuaError> {
        let state = self.state();
        let id = state.free_ids.pop().unwrap_or_else(|| {
            state.last_id += 1;
            CompiledId(state.last_id)
        });
        let compiled = CompiledFunction { id, drop_sender: state.drop_sender.clone() };
        self.store_in_registry(id.0).map(|()| compiled)
    }

    /// Removes the functions whose handles were dropped from the registry, so that they can be collected.
    pub fn release_functions(&mut self) -> Result<(), LuaError> {
        while let Ok(id) = self.state().drop_receiver.try_recv() {
            self.push_nil();
            self.store_in_registry(id.0)?;
            self.state().free_ids.push(id);
        }
        Ok(())
    }
}
