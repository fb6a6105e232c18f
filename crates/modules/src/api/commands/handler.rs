//! Calls a module's command for the engine: to run it, or to learn its keys or channels.

use std::cell::{Cell, RefCell};

use kvd_engine::{Command, KeyAccess, ModuleCommand, ModuleKeys};
use kvd_resp::{Args, Reply};

use super::info::write_status_set;
use super::key_specs::{self, KeySpec};
use super::{CommandDeclaration, CommandDetails};
use crate::api::events::blocked_clients::keep_command_arguments;
use crate::context::Purpose;
use crate::prelude::*;
use crate::string::ArgumentVector;

const CHANNEL_IS_PATTERN: c_int = 1;
/// Publishing and subscribing need a permission, and unsubscribing does not.
const CHANNEL_NEEDS_PERMISSION: c_int = 1 << 1 | 1 << 2;

thread_local! {
    /// The [`Context::redacted_arguments`] of the command that has finished last. The engine logs it right after.
    static REDACTED_ARGUMENTS: Cell<u64> = const { Cell::new(0) };
}

#[derive(Debug)]
struct CommandHandler {
    declaration: &'static CommandDeclaration,
    details: CommandDetails,
    /// 0 if it is not constant.
    first_key_index: usize,
    has_key_callback: bool,
}

pub(super) fn build_command(declaration: &'static CommandDeclaration) -> Command {
    let details = declaration.details.lock().clone();
    let has_key_callback = declaration.flags.contains("getkeys-api");
    let keys = match &details.key_specs[..] {
        _ if has_key_callback => ModuleKeys::Computed,
        [] => ModuleKeys::None,
        [spec] => spec.to_simple_range().unwrap_or(ModuleKeys::Computed),
        _ => ModuleKeys::Computed,
    };
    let first_key_index = if let ModuleKeys::Range { first_index, .. } = keys { first_index } else { 0 };
    let arity = details.arity;
    let handler =
        Box::leak(Box::new(CommandHandler { declaration, details, first_key_index, has_key_callback }));
    Command::for_module(
        &declaration.name,
        arity,
        declaration.flags.to_command_flags(),
        keys,
        find_secrets,
        handler,
    )
}

fn find_secrets(args: Args) -> Vec<usize> {
    let mask = REDACTED_ARGUMENTS.get();
    (1..args.len()).filter(|&index| mask & 1 << index.min(63) != 0).collect()
}

impl CommandHandler {
    #[inline]
    fn call_function(&self, ctx: &Context, argv: &mut ArgumentVector) {
        let argv = argv.as_mut_ptr();
        // SAFETY: the ABI contract. The command is in the table, so its module is loaded. No caller uses the
        // context after it has given up `argv`.
        unsafe {
            ctx.set_argv(argv);
            self.declaration.function.map(|function| function(ctx, argv.cast(), argv.len() as c_int));
        }
    }

    /// Returns the index and the flags of each argument that the command reports for `purpose`.
    fn request_positions(&self, args: Args, purpose: Purpose) -> Vec<(usize, c_int)> {
        let mut argv = ArgumentVector::new(args);
        let ctx = Context::with_purpose(self.declaration.module, purpose);
        self.call_function(&ctx, &mut argv);
        match &ctx.purpose {
            Purpose::FindKeys(positions) | Purpose::FindChannels(positions) => positions.take(),
            _ => Vec::new(),
        }
    }
}

impl ModuleCommand for CommandHandler {
    fn get_module_name(&self) -> &str {
        &self.declaration.module.name
    }

    fn run(&self, engine: &mut Engine, args: Args) -> bool {
        let module = self.declaration.module;
        let mut argv = ArgumentVector::new(args);
        // An inline string cannot change without changing its length.
        if let Some(key) = argv.get(self.first_key_index).filter(|key| key.is_inline()) {
            engine.share_key_hash(&args[self.first_key_index], key.as_bytes());
        }
        let ctx = Context::with_purpose(module, Purpose::Command(self.declaration));
        ctx.db.set(engine.get_selected_db());
        ctx.client.set(Some(engine.get_running_client_id()));
        ctx.client_number.set(engine.client().number);
        let empty_reply = Reply::new(engine.reply().protocol);
        *ctx.reply.borrow_mut() = ReplyTarget::Owned(std::mem::replace(engine.reply(), empty_reply).into());

        lend_engine(engine, || {
            self.call_function(&ctx, &mut argv);
            ctx.release_resources();
        });

        engine.forget_key_hash();
        REDACTED_ARGUMENTS.set(ctx.redacted_arguments.get());
        let (reply, has_error) =
            ctx.with_reply(|buffer| buffer.finish(engine, module)).expect("a command keeps its reply");
        *engine.reply() = reply;
        if let Some(handle) = ctx.events.get().created_wait {
            keep_command_arguments(handle, argv);
        }
        has_error
    }

    fn is_monitored(&self) -> bool {
        !["no-monitor", "admin"].into_iter().any(|flag| self.declaration.flags.contains(flag))
    }

    fn find_keys(&self, args: Args) -> Vec<(usize, KeyAccess)> {
        let specs = &self.details.key_specs;
        let mut keys = Vec::new();
        let incomplete_count = specs.iter().filter(|spec| !spec.collect_keys(args, &mut keys)).count();
        if !self.has_key_callback || (incomplete_count == 0 && !specs.is_empty()) {
            return keys;
        }
        let positions = self.request_positions(args, Purpose::FindKeys(RefCell::default()));
        positions.into_iter().map(|(index, flags)| (index, key_specs::to_key_access(flags as u64))).collect()
    }

    fn has_key_callback(&self) -> bool {
        self.has_key_callback
    }

    fn find_channels(&self, args: Args) -> Vec<(usize, bool)> {
        if !self.declaration.flags.contains("getchannels-api") {
            return Vec::new();
        }
        let positions = self.request_positions(args, Purpose::FindChannels(RefCell::default())).into_iter();
        let checked_positions = positions.filter(|(_, flags)| flags & CHANNEL_NEEDS_PERMISSION != 0);
        checked_positions.map(|(index, flags)| (index, flags & CHANNEL_IS_PATTERN != 0)).collect()
    }

    fn list_categories(&self) -> &[&'static str] {
        &self.details.categories
    }

    fn write_info(&self, reply: &mut Reply, categories: &[String]) {
        let specs = &self.details.key_specs;
        let (key_range, is_complete) = KeySpec::merge_ranges(specs);
        let movable_flag = (self.has_key_callback || !is_complete).then_some("movablekeys");
        reply.write_bulk(self.declaration.full_name.as_bytes());
        reply.write_int(self.details.arity as i64);
        write_status_set(reply, self.declaration.flags.iter_listed_names().chain(movable_flag));
        key_range.into_iter().for_each(|number| reply.write_int(number));
        write_status_set(reply, categories);
        self.details.documentation.write_tips(reply);
        reply.begin_set(specs.len());
        specs.iter().for_each(|spec| spec.write_description(reply));
    }

    fn write_docs(&self, reply: &mut Reply) -> usize {
        self.details.documentation.write_fields(reply, self.get_module_name())
    }
}

pub(super) extern "C" fn is_key_request(ctx: &Context) -> c_int {
    matches!(ctx.purpose, Purpose::FindKeys(_)).into()
}

pub(super) extern "C" fn is_channel_request(ctx: &Context) -> c_int {
    matches!(ctx.purpose, Purpose::FindChannels(_)).into()
}

/// Ignores an `index` that is not that of an argument.
fn add_position(ctx: &Context, positions: &RefCell<Vec<(usize, c_int)>>, index: c_int, flags: c_int) {
    if (1..ctx.argv().len()).contains(&(index as usize)) {
        positions.borrow_mut().push((index as usize, flags));
    }
}

pub(super) extern "C" fn report_key(ctx: &Context, index: c_int) {
    report_key_with_flags(ctx, index, key_specs::FULL_ACCESS as c_int);
}

pub(super) extern "C" fn report_key_with_flags(ctx: &Context, index: c_int, flags: c_int) {
    if let Purpose::FindKeys(positions) = &ctx.purpose {
        add_position(ctx, positions, index, flags);
    }
}

pub(super) extern "C" fn report_channel(ctx: &Context, index: c_int, flags: c_int) {
    if let Purpose::FindChannels(positions) = &ctx.purpose {
        add_position(ctx, positions, index, flags);
    }
}
