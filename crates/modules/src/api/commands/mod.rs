//! Declares a module's commands and ACL categories. They enter the command table when `OnLoad` has succeeded.

mod flags;
mod handler;
mod info;
mod key_specs;

use std::ffi::CString;

use kvd_engine::Command;
use parking_lot::Mutex;

use self::flags::DeclaredFlags;
use self::info::{CommandInfo, Documentation};
use self::key_specs::KeySpec;
use crate::context::Purpose;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "CreateCommand" => create_command,
        "CreateSubcommand" => create_subcommand,
        "GetCommand" => find_command,
        "SetCommandInfo" => set_command_info,
        "AddACLCategory" => add_category,
        "SetCommandACLCategories" => set_categories,
        "GetCurrentCommandName" => get_running_command_name,
        "IsKeysPositionRequest" => handler::is_key_request,
        "KeyAtPos" => handler::report_key,
        "KeyAtPosWithFlags" => handler::report_key_with_flags,
        "IsChannelsPositionRequest" => handler::is_channel_request,
        "ChannelAtPosWithFlags" => handler::report_channel,
        "GetCommandKeys" => key_specs::find_request_keys,
        "GetCommandKeysWithFlags" => key_specs::find_request_keys_with_flags,
    },
    on_unload: |_, module| {
        DECLARATIONS.lock().retain(|command| command.module.id != module.id);
        CATEGORIES.lock().retain(|(module_id, _)| *module_id != module.id);
    },
    ..Subject::EMPTY
};

/// As in Redis, including the built-in ones.
const MAX_CATEGORY_COUNT: usize = 64;

type CommandFunction = unsafe extern "C" fn(&Context, *mut *mut ModuleString, c_int) -> c_int;

/// A command or subcommand. It is never freed, because requests and modules may keep referring to it.
#[derive(Debug)]
pub(crate) struct CommandDeclaration {
    module: &'static Module,
    parent: Option<&'static Self>,
    name: String,
    /// `container|subcommand` for a subcommand.
    pub full_name: CString,
    /// `None` for a container.
    function: Option<CommandFunction>,
    flags: DeclaredFlags,
    details: Mutex<CommandDetails>,
}

/// What a module can set after it has created a command.
#[derive(Debug, Clone, Default)]
struct CommandDetails {
    arity: isize,
    key_specs: Vec<KeySpec>,
    categories: Vec<&'static str>,
    documentation: Documentation,
}

static DECLARATIONS: Mutex<Vec<&'static CommandDeclaration>> = Mutex::new(Vec::new());
/// Each category, with the id of the module that has added it.
static CATEGORIES: Mutex<Vec<(u64, &'static str)>> = Mutex::new(Vec::new());

/// Returns the table entries of the commands of `module`, and its ACL categories.
pub(crate) fn build_commands(module: &Module) -> (&'static [Command], Vec<&'static str>) {
    let declarations = DECLARATIONS.lock();
    let iter_children = |parent: Option<&'static CommandDeclaration>| {
        declarations.iter().copied().filter(move |command| {
            command.module.id == module.id
                && command.parent.map(std::ptr::from_ref) == parent.map(std::ptr::from_ref)
        })
    };
    let commands = iter_children(None).map(|command| {
        let subcommands = Vec::from_iter(iter_children(Some(command)).map(handler::build_command));
        handler::build_command(command).subcommands(subcommands.leak())
    });
    let categories = CATEGORIES.lock();
    let own_categories = categories.iter().filter(|(module_id, _)| *module_id == module.id);
    (Vec::from_iter(commands).leak(), own_categories.map(|(_, name)| *name).collect())
}

fn find_declaration(full_name: &[u8]) -> Option<&'static CommandDeclaration> {
    DECLARATIONS
        .lock()
        .iter()
        .copied()
        .find(|command| command.full_name.as_bytes().eq_ignore_ascii_case(full_name))
}

/// Returns `None` if the declaration is invalid.
fn declare_command(
    module: &'static Module,
    parent: Option<&'static CommandDeclaration>,
    [name, flags]: [&[u8]; 2],
    function: Option<CommandFunction>,
    key_range: [c_int; 3],
) -> Option<()> {
    let name = str::from_utf8(name).ok()?;
    let flags = DeclaredFlags::parse(flags)?;
    let full_name = parent.map_or(name.into(), |parent| format!("{}|{name}", parent.name));
    let is_rejected = with_engine(|engine| {
        (parent.is_none() && engine.is_command_name_taken(name))
            || (flags.contains("no-cluster") && engine.settings().cluster_enabled)
    })?;
    if is_rejected
        || !module.is_loading()
        || !(1..=u8::MAX.into()).contains(&name.len())
        || name.contains([' ', '\r', '\n', '|', '@', '=', ','])
        || parent.is_some_and(|parent| parent.parent.is_some() || parent.function.is_some())
        || find_declaration(full_name.as_bytes()).is_some()
    {
        return None;
    }
    let details = CommandDetails {
        arity: if function.is_some() && parent.is_none() { -1 } else { -2 },
        key_specs: Vec::from_iter(KeySpec::from_range(key_range, flags.contains("getkeys-api"))),
        ..CommandDetails::default()
    };
    let full_name = CString::new(full_name).ok()?;
    let declaration = CommandDeclaration {
        module,
        parent,
        name: name.into(),
        full_name,
        function,
        flags,
        details: details.into(),
    };
    DECLARATIONS.lock().push(Box::leak(Box::new(declaration)));
    Some(())
}

unsafe extern "C" fn create_command(
    ctx: &Context,
    name: *const c_char,
    function: Option<CommandFunction>,
    flags: *const c_char,
    first_key_index: c_int,
    last_key_index: c_int,
    key_step: c_int,
) -> c_int {
    // SAFETY: the ABI contract.
    let texts = [name, flags].map(|text| unsafe { borrow_c_string(text) });
    to_status(
        declare_command(ctx.module(), None, texts, function, [first_key_index, last_key_index, key_step])
            .is_some(),
    )
}

unsafe extern "C" fn create_subcommand(
    parent: &'static CommandDeclaration,
    name: *const c_char,
    function: Option<CommandFunction>,
    flags: *const c_char,
    first_key_index: c_int,
    last_key_index: c_int,
    key_step: c_int,
) -> c_int {
    // SAFETY: the ABI contract.
    let texts = [name, flags].map(|text| unsafe { borrow_c_string(text) });
    let key_range = [first_key_index, last_key_index, key_step];
    to_status(declare_command(parent.module, Some(parent), texts, function, key_range).is_some())
}

/// Finds only the commands of the calling module.
unsafe extern "C" fn find_command(
    ctx: &Context,
    full_name: *const c_char,
) -> Option<&'static CommandDeclaration> {
    // SAFETY: the ABI contract.
    find_declaration(unsafe { borrow_c_string(full_name) })
        .filter(|command| command.module.id == ctx.module().id)
}

unsafe extern "C" fn set_command_info(command: &CommandDeclaration, info: &CommandInfo) -> c_int {
    let mut details = command.details.lock();
    // SAFETY: the ABI contract.
    let (documentation, key_specs) = match unsafe { info.parse() } {
        Ok(_) if !command.module.is_loading() => return fail_with(libc::EINVAL),
        Ok(_) if !details.documentation.is_empty() || details.key_specs.len() > 1 => {
            return fail_with(libc::EEXIST);
        }
        Ok(parsed) => parsed,
        Err(cause) => {
            tracing::warn!("invalid information for the command {}: {cause}", command.name);
            return fail_with(libc::EINVAL);
        }
    };
    details.documentation = documentation;
    if let Some(key_specs) = key_specs {
        details.key_specs = key_specs;
    }
    if info.arity != 0 {
        details.arity = info.arity as isize;
    }
    OK
}

/// Returns every category, with whether a module may add one of the same name.
fn list_categories() -> Vec<(&'static str, bool)> {
    let mut categories = Vec::from_iter(CATEGORIES.lock().iter().map(|&(_, name)| (name, false)));
    for category in with_engine(|engine| Vec::from_iter(engine.iter_acl_categories())).unwrap_or_default() {
        if categories.iter().all(|(name, _)| *name != category.0) {
            categories.push(category);
        }
    }
    categories
}

unsafe extern "C" fn add_category(ctx: &Context, name: *const c_char) -> c_int {
    // SAFETY: the ABI contract.
    let name = String::from_utf8_lossy(unsafe { borrow_c_string(name) }).to_ascii_lowercase();
    let is_valid =
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    let categories = list_categories();
    if !is_valid || !ctx.module().is_loading() {
        fail_with(libc::EINVAL)
    } else if name == "all" || categories.contains(&(&name, false)) {
        fail_with(libc::EBUSY)
    } else if categories.len() >= MAX_CATEGORY_COUNT {
        fail_with(libc::ENOMEM)
    } else {
        CATEGORIES.lock().push((ctx.module().id, name.leak()));
        OK
    }
}

/// `names` are separated by spaces.
unsafe extern "C" fn set_categories(command: Option<&CommandDeclaration>, names: *const c_char) -> c_int {
    let known_categories = list_categories();
    let find_category = |name: &[u8]| {
        known_categories
            .iter()
            .map(|category| category.0)
            .find(|known| known.as_bytes().eq_ignore_ascii_case(name))
    };
    // SAFETY: the ABI contract.
    let categories =
        flags::split_words(unsafe { borrow_c_string(names) }).map(find_category).collect::<Option<_>>();
    let Some((command, categories)) = command.filter(|command| command.module.is_loading()).zip(categories)
    else {
        return ERR;
    };
    command.details.lock().categories = categories;
    OK
}

extern "C" fn get_running_command_name(ctx: Option<&Context>) -> *const c_char {
    match ctx.map(|ctx| &ctx.purpose) {
        Some(Purpose::Command(command)) => command.full_name.as_ptr(),
        _ => std::ptr::null(),
    }
}
