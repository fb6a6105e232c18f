//! The list of loaded modules, and the MODULE command.

use std::sync::Arc;

use kvd_resp::{Args, Reply};

use super::{LoadRequest, ModuleHost};
use crate::dispatch::command::EngineHandler;
use crate::parse::to_keyword;
use crate::{Command, Engine, Error, Result, Users, err};

/// A loaded module.
#[derive(Debug, Clone)]
pub struct ModuleInfo {
    /// The name that it has declared.
    pub name: String,
    /// The version that it has declared.
    pub version: i32,
    /// The path of its shared library, as the user wrote it.
    pub path: Vec<u8>,
    /// The arguments of its `OnLoad` function.
    pub args: Vec<Vec<u8>>,
    /// Its top-level commands, from [`Command::for_module`].
    pub commands: &'static [Command],
    /// The ACL categories that it has added, in lower case.
    pub categories: Vec<&'static str>,
}

const fn define_subcommand(name: &'static str, arity: isize, handler: EngineHandler) -> Command {
    Command::engine(name, arity, handler).admin().no_script()
}

#[rustfmt::skip]
pub(crate) const MODULE_COMMAND: Command = Command::container("module", &[
    define_subcommand("list", 2, list).doc("", "Lists the loaded modules."),
    define_subcommand("load", -3, load).protected().secret_args(find_module_argument_indexes)
        .doc("path [arg [arg ...]]", "Loads a module."),
    define_subcommand("loadex", -3, loadex).protected().secret_args(find_module_argument_indexes)
        .doc("path [CONFIG name value [CONFIG name value ...]] [ARGS arg [arg ...]]", "Loads a module with values for its settings."),
    define_subcommand("unload", 3, unload).protected().doc("name", "Unloads a module."),
]).doc("", "Manages modules.");

/// A module's arguments and settings may include passwords.
fn find_module_argument_indexes(args: Args) -> Vec<usize> {
    (3..args.len()).collect()
}

fn list(engine: &mut Engine, _: Args) -> Result {
    write_module_list(&mut engine.cx.reply, &engine.modules.loaded, true);
    Ok(())
}

/// HELLO omits the arguments, because it needs no permission.
pub(crate) fn write_module_list(reply: &mut Reply, modules: &[ModuleInfo], includes_args: bool) {
    reply.begin_array(modules.len());
    for module in modules {
        reply.begin_map(4);
        ["name", &module.name, "ver"].into_iter().for_each(|text| reply.write_bulk(text));
        reply.write_int(module.version.into());
        [b"path", &module.path[..], b"args"].into_iter().for_each(|text| reply.write_bulk(text));
        reply.write_bulk_array(if includes_args { &module.args[..] } else { &[] });
    }
}

fn get_host(engine: &Engine) -> Result<&'static dyn ModuleHost> {
    engine.modules.host.ok_or(Error::new("ERR this process does not load modules"))
}

fn load_and_reply(engine: &mut Engine, request: LoadRequest) -> Result {
    get_host(engine)?.load_module(engine, request).map_err(|cause| err!("Error loading module: {cause}"))?;
    engine.cx.reply.write_ok();
    Ok(())
}

fn load(engine: &mut Engine, args: Args) -> Result {
    let module_args = args.skip(3).iter().map(Vec::from).collect();
    load_and_reply(engine, LoadRequest { path: args[2].into(), args: module_args, configs: Vec::new() })
}

fn loadex(engine: &mut Engine, args: Args) -> Result {
    let mut request = LoadRequest { path: args[2].into(), ..LoadRequest::default() };
    let mut options = args.skip(3);
    while let Some(option) = options.pop_front() {
        match &*to_keyword(option) {
            b"config" if options.len() >= 2 => {
                request.configs.retain(|(name, _)| !name.eq_ignore_ascii_case(&options[0]));
                request.configs.push((options[0].into(), options[1].into()));
                options = options.skip(2);
            }
            b"args" => {
                request.args = options.iter().map(Vec::from).collect();
                break;
            }
            _ => return Err(Error::new("ERR Error loading module: invalid LOADEX arguments")),
        }
    }
    load_and_reply(engine, request)
}

fn unload(engine: &mut Engine, args: Args) -> Result {
    let result = get_host(engine)?.unload_module(engine, &args[2]);
    result.map_err(|cause| err!("Error unloading module: {cause}"))?;
    engine.cx.reply.write_ok();
    Ok(())
}

impl Engine {
    /// The loaded modules, in load order.
    pub fn list_modules(&self) -> &[ModuleInfo] {
        &self.modules.loaded
    }

    /// Lists `module`, and adds its commands and ACL categories. The error is the cause.
    pub fn register_module(&mut self, module: ModuleInfo) -> std::result::Result<(), String> {
        if !self.table.has_capacity_for(module.commands) {
            return Err(format!(
                "its {} commands exceed the command table's capacity",
                module.commands.len()
            ));
        }
        self.modules.loaded.push(module);
        self.apply_module_list();
        Ok(())
    }

    /// Removes the module `name`, and restores the built-in commands that it has replaced.
    pub fn unregister_module(&mut self, name: &str) {
        self.modules.loaded.retain(|module| module.name != name);
        self.apply_module_list();
    }

    /// Replaces the arguments that MODULE LIST and CONFIG REWRITE give for the module `name`.
    pub fn set_module_args(&mut self, name: &str, args: Vec<Vec<u8>>) {
        if let Some(module) = self.modules.loaded.iter_mut().find(|module| module.name == name) {
            module.args = args;
            self.update_module_settings();
        }
    }

    /// Whether an ACL rule names a command that only the module `name` provides.
    pub fn has_rule_for_module(&self, name: &str) -> bool {
        let builtin_table = self.modules.builtin_table.as_ref().unwrap_or(&self.table);
        self.acl.users.has_command_rule(|command_name| {
            let command =
                self.table.find_by_canonical_name(command_name).map(|id| self.table.entry(id).command);
            command
                .and_then(Command::get_module_command)
                .is_some_and(|command| command.get_module_name() == name)
                && builtin_table.find_by_canonical_name(command_name).is_none()
        })
    }

    /// Checks the names in the configured ACL rules. Call it once the configured modules are loaded, since
    /// unknown names are accepted until then.
    pub fn validate_configured_users(&self) -> std::result::Result<(), String> {
        let settings = &self.cx.settings;
        let acl_file = settings.aclfile.as_ref().map(|file| {
            let path = settings.dir.join(file);
            self.platform.config.read_file(&path).map_err(|error| format!("{}: {error}", path.display()))
        });
        let users = Users::load(&self.table, settings, &acl_file.transpose()?.unwrap_or_default());
        users
            .map_err(|error| error.to_string())?
            .warnings
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        Ok(())
    }

    fn update_module_settings(&mut self) {
        let to_line = |module: &ModuleInfo| [std::slice::from_ref(&module.path), &module.args].concat();
        self.cx.settings.loadmodule = self.modules.loaded.iter().map(to_line).collect();
    }

    fn apply_module_list(&mut self) {
        let builtin_table = self.modules.builtin_table.get_or_insert_with(|| self.table.clone());
        let table =
            builtin_table.with_modules(&self.table, &self.modules.loaded, &self.cx.settings.rename_command);
        self.stats.commands.resize_with(table.entries().len(), Default::default);
        for id in table.iter_ids().filter(|&id| table.is_unloaded(id)) {
            self.stats.commands[usize::from(id.0)] = Default::default();
        }
        self.table = Arc::new(table);
        self.acl.users.recompile(&self.table);
        self.apply_users();
        self.update_module_settings();
        // The requests that follow in the same pipeline must be looked up again.
        self.cx.end_run();
    }
}
