//! Compiles scripts, loads libraries and runs them.

use std::time::{Duration, Instant};

use kvd_resp::{Args, Reply};

use crate::arguments::NativeResult;
use crate::convert::{self, ReplyWriter};
use crate::state::{CompiledFunction, CompiledId, InternedKey, LuaError, RegistrySlot, RunState, State};
use crate::vm::{NativeExit, Slot, Stack, Value, Vm};
use crate::{CompileError, Function, Host, InvalidRequest, LoadLibraryError, StopReason, sandbox};

/// Less garbage than this is left to Lua's incremental collector.
const MIN_GARBAGE_BYTES: usize = 1 << 20;

/// The kind of code that an interpreter runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// EVAL scripts, which read their input from the globals `KEYS` and `ARGV`.
    Scripts,
    /// Library functions, which receive their keys and arguments as two parameters.
    Functions,
}

/// One invocation of a script or function.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// The compiled script or function.
    pub code: CompiledId,
    /// The script's SHA-1 or the function's name, for error messages.
    pub name: &'a [u8],
    /// The key arguments.
    pub keys: Args<'a>,
    /// The arguments after the keys.
    pub arguments: Args<'a>,
}

/// A sandboxed Lua state with its compiled scripts or functions.
pub struct Interpreter {
    vm: Vm,
    kind: Kind,
    /// The heap size after the last explicit collection.
    live_bytes: usize,
}

impl Interpreter {
    /// `seed` is for `math.random`. `memory_limit`, at most 2 GiB, applies to the heap and to each reply and
    /// buffer. A script uses up to 1.5 MiB of the thread's stack.
    pub fn new(kind: Kind, seed: u64, memory_limit: usize) -> Self {
        assert!(memory_limit <= 2 << 30);
        let mut vm = Vm::new(memory_limit, State::new(seed));
        let result = vm.enter(&mut NullHost::default(), |stack| {
            stack.push_native(record_error_position);
            stack.store_in_registry(RegistrySlot::ErrorHandler)?;
            sandbox::build_sandbox(stack, kind)
        });
        result.expect("building the sandbox is deterministic and within the memory limit");
        Self { vm, kind, live_bytes: 0 }
    }

    /// The size of the heap in bytes.
    pub fn used_memory(&self) -> usize {
        self.vm.used_memory()
    }

    /// Compiles a script. `source` must not include the shebang line.
    pub fn compile(&mut self, source: &[u8]) -> Result<CompiledFunction, CompileError> {
        self.enter(&mut NullHost::default(), |stack| {
            let compiled = stack.release_functions().and_then(|()| stack.compile(source, c"@user_script"));
            compiled
                .and_then(|()| stack.register_compiled())
                .map_err(|error| make_compile_error(stack, error))
        })
    }

    /// Runs a library's code and returns the functions that it registered. `source` must not include the
    /// shebang line.
    pub fn load_library(
        &mut self,
        source: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Vec<Function>, LoadLibraryError> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        self.enter(&mut NullHost { deadline }, |stack| {
            let compiled = stack.compile(source, c"@user_function");
            compiled.map_err(|error| make_compile_error(stack, error))?;
            stack.state().registered_functions = Some(Vec::new());
            let load_result = sandbox::select_globals(stack, RegistrySlot::LoadingGlobals)
                .and_then(|()| stack.call(1, None));
            let functions = stack.state().registered_functions.take().unwrap_or_default();
            let load_result = load_result.map_err(|error| format_error_reply(stack, error).0);
            stack.truncate(0);
            let restore_result = sandbox::select_globals(stack, RegistrySlot::Globals)
                .map_err(|error| format_error_reply(stack, error).0);
            load_result
                .and(restore_result)
                .map(|()| functions)
                .map_err(|text| LoadLibraryError::Runtime(String::from_utf8_lossy(&text).into_owned()))
        })
    }

    /// Runs `call` and writes exactly one reply.
    pub fn run(&mut self, call: Call, host: &mut dyn Host, reply: &mut Reply) {
        let kind = self.kind;
        self.enter(host, |stack| {
            let start = reply.bytes.len();
            if let Err(error) = call_function(stack, kind, call, reply) {
                reply.bytes.truncate(start);
                let (mut text, is_counted) = format_error_reply(stack, error);
                if let Some(position) = stack.state().run.error_position.take() {
                    text.extend([b" script: ", call.name, b", on ", position.as_bytes(), b"."].concat());
                }
                reply.write_error(text);
                if !is_counted {
                    stack.host().count_error(reply.bytes[start + 1..].trim_ascii_end());
                }
            }
        });
    }

    #[inline]
    fn enter<T>(&mut self, host: &mut dyn Host, operation: impl FnOnce(&mut Stack) -> T) -> T {
        let result = self.vm.enter(host, |stack| {
            stack.state().run = RunState::default();
            operation(stack)
        });
        // Lua collects only while it allocates, so an idle interpreter would retain a large script's garbage.
        if self.used_memory() > (self.live_bytes * 2).min(self.live_bytes + (256 << 20)) + MIN_GARBAGE_BYTES {
            self.collect_garbage();
        }
        result
    }

    #[cold]
    fn collect_garbage(&mut self) {
        let kind = self.kind;
        self.vm.enter(&mut NullHost::default(), |stack| {
            if kind == Kind::Scripts {
                let globals = stack.push_from_registry(RegistrySlot::Globals);
                for name in [InternedKey::Keys, InternedKey::Argv] {
                    stack.push_from_registry(name);
                    stack.push_boolean(false);
                    // If this fails, the last input stays allocated until the next run.
                    let _ = stack.raw_set(globals);
                }
            }
            // Each collection only halves Lua's internal buffers.
            let mut previous_bytes = usize::MAX;
            while stack.used_memory() < previous_bytes - previous_bytes / 16 {
                previous_bytes = stack.used_memory();
                stack.collect_garbage();
            }
        });
        self.live_bytes = self.used_memory();
    }
}

#[inline]
fn call_function(stack: &mut Stack, kind: Kind, call: Call, reply: &mut Reply) -> Result<(), LuaError> {
    let handler = stack.push_from_registry(RegistrySlot::ErrorHandler);
    let function = stack.push_from_registry(call.code.0);
    match kind {
        Kind::Scripts => {
            let globals = stack.push_from_registry(RegistrySlot::Globals);
            for (name, args) in [(InternedKey::Keys, call.keys), (InternedKey::Argv, call.arguments)] {
                stack.push_from_registry(name);
                push_args(stack, args)?;
                stack.raw_set(globals)?;
            }
            stack.pop();
        }
        Kind::Functions => {
            push_args(stack, call.keys)?;
            push_args(stack, call.arguments)?;
        }
    }
    stack.call(function, Some(handler))?;
    stack.check_stopped()?;
    stack.truncate(function.min(stack.top()));
    ReplyWriter::new(reply).write_value(stack, function, 0)
}

#[inline]
fn push_args(stack: &mut Stack, args: Args) -> Result<(), LuaError> {
    let table = stack.push_table(args.len(), 0);
    (1..).zip(args.iter()).try_for_each(|(index, arg)| {
        stack.push_string(arg);
        stack.set_item(table, index)?;
        stack.check_memory()
    })
}

/// The error handler. It records the position of an uncaught error before the call stack unwinds.
fn record_error_position(stack: &mut Stack) -> NativeResult {
    let position = (1..=3).find_map(|level| stack.get_position(level));
    let position = position.map(|(chunk, line)| format!("{}:{line}", String::from_utf8_lossy(chunk)));
    stack.state().run.error_position = position;
    Ok(NativeExit::Return(1))
}

/// Returns the text of the error reply for `error`, and whether the host has already counted it.
fn format_error_reply(stack: &mut Stack, error: LuaError) -> (Vec<u8>, bool) {
    if let Some(reason) = stack.state().run.stop_reason {
        return (reason.to_reply_text().into(), false);
    }
    if !matches!(error, LuaError::Thrown) {
        stack.truncate(0);
        stack.push_error(error);
    }
    let error = stack.top();
    if !stack.is_table(error) {
        return ([&b"ERR "[..], &format_value(stack, error)].concat(), false);
    }
    let text = stack.push_from_registry(InternedKey::Err);
    match stack.raw_get(error) {
        Value::String(_) | Value::Number(_) => (format_value(stack, text), convert::is_counted(stack, error)),
        _ => (b"ERR unknown error".to_vec(), false),
    }
}

fn format_value(stack: &Stack, slot: Slot) -> Vec<u8> {
    match stack.get(slot) {
        Value::String(text) => convert::trim_error_text(text).to_vec(),
        Value::Number(number) => number.to_string().into(),
        Value::Boolean(boolean) => boolean.to_string().into(),
        other => other.type_name().into(),
    }
}

fn make_compile_error(stack: &mut Stack, error: LuaError) -> CompileError {
    stack.push_error(error);
    CompileError(String::from_utf8_lossy(&format_value(stack, stack.top())).into_owned())
}

/// The host while no script runs. Library code has no API for calling commands while it loads.
#[derive(Default)]
struct NullHost {
    deadline: Option<Instant>,
}

impl Host for NullHost {
    fn call(&mut self, _: Args, reply: &mut Reply) {
        reply.write_error("ERR Commands cannot be called while a library loads");
    }

    fn is_permitted(&mut self, _: Args) -> Result<bool, InvalidRequest> {
        Ok(false)
    }

    fn set_replicated(&mut self, _: bool) {}

    fn count_error(&mut self, _: &[u8]) {}

    fn poll(&mut self) -> Result<(), StopReason> {
        let is_expired = self.deadline.is_some_and(|deadline| Instant::now() > deadline);
        if is_expired { Err(StopReason::LoadTimeout) } else { Ok(()) }
    }
}
