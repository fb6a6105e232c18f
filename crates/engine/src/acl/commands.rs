//! ACL and its subcommands.

use std::path::PathBuf;

use kvd_resp::Args;
use rand::RngExt;
use sha2::{Digest as _, Sha256};

use super::role::AclRole;
use super::rule::RuleContext;
use super::selector::Selector;
use super::selector_list::SelectorList;
use super::{AclRequest, DEFAULT_USER, User, Users, category, log};
use crate::commands::client::define_connection_command;
use crate::parse::{self, truncate_for_error};
use crate::{Command, Engine, Error, Result, err};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[Command::container("acl", &[
    define_connection_command("cat", -2, cat).doc("[category]", "Lists the categories, or the commands of one."),
    define_connection_command("delrole", -3, delrole).admin().doc("rolename [rolename ...]", "Deletes roles that no user holds."),
    define_connection_command("deluser", -3, deluser).admin().secret_args(find_all_argument_indexes)
        .doc("username [username ...]", "Deletes users, and closes their connections."),
    define_connection_command("digest", 2, digest).admin().doc("", "Returns a fingerprint of all users and roles."),
    define_connection_command("dryrun", -4, dryrun).admin().secret_args(|args| (4..args.len()).collect())
        .doc("username command [arg [arg ...]]", "Checks whether a user is permitted to run a request."),
    define_connection_command("genpass", -2, genpass).doc("[bits]", "Generates a random password."),
    define_connection_command("getrole", 3, getrole).admin().doc("rolename", "Describes a role."),
    define_connection_command("getuser", 3, getuser).admin().secret_args(find_all_argument_indexes).doc("username", "Describes a user."),
    define_connection_command("list", 2, list).admin().doc("", "Returns the rules of every role and user."),
    define_connection_command("load", 2, load).admin().doc("", "Replaces the users with those of the ACL file."),
    define_connection_command("log", -2, log::acl_log).admin().doc("[count | RESET]", "Lists or deletes the most recent denials."),
    define_connection_command("roles", 2, roles).admin().doc("", "Lists the names of the roles."),
    define_connection_command("save", 2, save).admin().doc("", "Writes the users to the ACL file."),
    define_connection_command("setrole", -3, setrole).admin().secret_args(find_all_argument_indexes)
        .doc("rolename [rule [rule ...]]", "Creates or changes a role."),
    define_connection_command("setuser", -3, setuser).admin().secret_args(find_all_argument_indexes)
        .doc("username [rule [rule ...]]", "Creates or changes a user."),
    define_connection_command("store", -2, super::storage::store).admin().secret_args(find_all_argument_indexes)
        .doc("[username [password]]", "Makes one user's current definition last across restarts."),
    define_connection_command("storerole", 3, super::storage::store_role).admin()
        .doc("rolename", "Makes one role's current definition last across restarts."),
    define_connection_command("users", 2, users).admin().doc("", "Lists the names of the users."),
    define_connection_command("whoami", 2, whoami).doc("", "Returns this connection's user."),
]).sentinel().doc("", "Manages users and their permissions.")];

fn find_all_argument_indexes(args: Args) -> Vec<usize> {
    (2..args.len()).collect()
}

fn cat(engine: &mut Engine, args: Args) -> Result {
    let name = match args.get(2) {
        _ if args.len() > 3 => return Err(Error::subcommand_syntax(args)),
        None => {
            return Ok(engine
                .cx
                .reply
                .write_bulk_array(Vec::from_iter(category::iter_category_names(&engine.table))));
        }
        Some(name) => category::find_category(&engine.table, name)
            .ok_or_else(|| err!("Unknown category '{}'", truncate_for_error(name)))?,
    };
    let entries = engine.table.iter_listed().filter(|entry| category::is_in_category(entry, name));
    engine.cx.reply.write_bulk_array(Vec::from_iter(entries.map(|entry| &entry.full_name)));
    Ok(())
}

fn setuser(engine: &mut Engine, args: Args) -> Result {
    let mut parser_context = RuleContext::new(&engine.table, &engine.acl.users.roles, &engine.cx.settings);
    let old_user = match engine.acl.users.get(&args[2]) {
        Some(user) => User::clone(user),
        None => User::new(&args[2], &engine.table, parser_context.allows_all_channels),
    };
    let new_user =
        old_user.with_rules(args.skip(3).iter(), &mut parser_context).map_err(|error| err!("{error}"))?;
    engine.acl.users.insert(new_user);
    engine.apply_users();
    engine.cx.reply.write_ok();
    Ok(())
}

fn deluser(engine: &mut Engine, args: Args) -> Result {
    if args.skip(2).iter().any(|name| name == DEFAULT_USER) {
        return Err(Error::new("ERR The 'default' user cannot be removed"));
    }
    engine.cx.reply.write_count(args.skip(2).iter().filter(|name| engine.acl.users.remove(name)).count());
    engine.apply_users();
    Ok(())
}

fn getuser(engine: &mut Engine, args: Args) -> Result {
    let reply = &mut engine.cx.reply;
    let Some(user) = engine.acl.users.get(&args[2]) else { return Ok(reply.write_null()) };
    // A user with only Redis's rules has only Redis's fields.
    let has_valkey_rules =
        !user.roles.is_empty() || !user.selectors.iter().all(Selector::allows_all_databases);
    reply.begin_map(2 + SelectorList::count_fields(has_valkey_rules) + usize::from(has_valkey_rules));
    reply.write_bulk("flags");
    let flags = user.list_flags();
    reply.begin_set(flags.len());
    flags.into_iter().for_each(|flag| reply.write_bulk(flag));
    reply.write_bulk("passwords");
    reply.write_bulk_array(&user.password_hashes);
    user.selectors.write_fields(reply, has_valkey_rules);
    if has_valkey_rules {
        reply.write_bulk("roles");
        reply.write_bulk_array(user.roles.iter().map(|role| &role.name));
    }
    Ok(())
}

fn setrole(engine: &mut Engine, args: Args) -> Result {
    let roles = &engine.acl.users.roles;
    let mut parser_context = RuleContext::new(&engine.table, roles, &engine.cx.settings);
    let old_role = match roles.get(&args[2]) {
        Some(role) => AclRole::clone(role),
        None => AclRole::new(&args[2], &parser_context),
    };
    let new_role =
        old_role.with_rules(args.skip(3).iter(), &mut parser_context).map_err(|error| err!("{error}"))?;
    engine.acl.users.insert_role(new_role);
    engine.apply_users();
    engine.cx.reply.write_ok();
    Ok(())
}

fn delrole(engine: &mut Engine, args: Args) -> Result {
    let users = &mut engine.acl.users;
    let names = args.skip(2);
    if let Some(name) = names.iter().find(|name| users.iter_role_members(name).next().is_some()) {
        let name = truncate_for_error(name);
        return Err(err!("Role '{name}' is assigned to one or more users. Remove it from them first."));
    }
    engine.cx.reply.write_count(names.iter().filter_map(|name| users.roles.remove(name)).count());
    Ok(())
}

fn getrole(engine: &mut Engine, args: Args) -> Result {
    let reply = &mut engine.cx.reply;
    let users = &engine.acl.users;
    let Some(role) = users.roles.get(&args[2]) else { return Ok(reply.write_null()) };
    reply.begin_map(SelectorList::count_fields(true) + 1);
    role.selectors.write_fields(reply, true);
    reply.write_bulk("users");
    let members = users.iter_role_members(&role.name);
    reply.write_bulk_array(Vec::from_iter(members.map(|user| &user.name)));
    Ok(())
}

fn roles(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_bulk_array(engine.acl.users.roles.keys());
    Ok(())
}

fn list(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_bulk_array(engine.acl.users.format_lines());
    Ok(())
}

/// The XOR of the SHA-256 of each line of ACL LIST.
fn digest(engine: &mut Engine, _: Args) -> Result {
    let mut digest = [0u8; 32];
    for line in engine.acl.users.format_lines() {
        digest.iter_mut().zip(Sha256::digest(line)).for_each(|(byte, line_byte)| *byte ^= line_byte);
    }
    engine.cx.reply.write_bulk(digest.map(|byte| format!("{byte:02x}")).concat());
    Ok(())
}

fn users(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_bulk_array(engine.acl.users.iter().map(|user| &user.name));
    Ok(())
}

fn whoami(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_bulk(engine.sessions.clients[engine.cx.client_id()].user_name());
    Ok(())
}

fn dryrun(engine: &mut Engine, args: Args) -> Result {
    let name = &args[2];
    let request = args.skip(3);
    let user =
        engine.acl.users.get(name).ok_or_else(|| err!("User '{}' not found", truncate_for_error(name)))?;
    let id = engine
        .table
        .find_exposed(request)
        .ok_or_else(|| err!("Command '{}' not found", truncate_for_error(&request[0])))?;
    engine.table.check_arity(Some(id), request)?;
    match user.find_denial(&AclRequest::new(&engine.cx, &engine.table, id, request)) {
        Some(denial) => engine.cx.reply.write_bulk(denial.format_message(
            name,
            &engine.table.entry(id).full_name,
            request,
        )),
        None => engine.cx.reply.write_ok(),
    }
    Ok(())
}

fn genpass(engine: &mut Engine, args: Args) -> Result {
    let bit_count = match args.get(2).map(parse::parse_int).transpose()?.unwrap_or(256) {
        _ if args.len() > 3 => return Err(Error::subcommand_syntax(args)),
        bit_count @ 1..=4096 => bit_count as usize,
        _ => {
            return Err(Error::new(
                "ERR ACL GENPASS argument must be the number of bits for the output password, a positive number \
                 up to 4096",
            ));
        }
    };
    // The engine's generator is not cryptographic: its state can be inferred from RANDOMKEY and similar
    // commands.
    let mut secure_rng = rand::rng();
    engine.cx.reply.write_bulk(Vec::from_iter(
        (0..bit_count.div_ceil(4)).map(|_| b"0123456789abcdef"[secure_rng.random_range(0..16)]),
    ));
    Ok(())
}

fn resolve_acl_file_path(engine: &Engine) -> Result<PathBuf> {
    engine.cx.settings.aclfile.as_ref().map(|file| engine.cx.settings.dir.join(file)).ok_or(Error::new(
        "ERR This instance is not configured to use an ACL file. Set aclfile, or keep users in the config file \
         with CONFIG REWRITE.",
    ))
}

fn load(engine: &mut Engine, _: Args) -> Result {
    let path = resolve_acl_file_path(engine)?;
    let contents = engine
        .platform
        .config
        .read_file(&path)
        .map_err(|error| err!("cannot read {}: {error}", path.display()))?;
    let users = Users::load(&engine.table, &engine.cx.settings, &contents)
        .map_err(|error| err!("{error}. No user has changed."))?;
    users.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    engine.set_users(users);
    engine.cx.reply.write_ok();
    Ok(())
}

fn save(engine: &mut Engine, _: Args) -> Result {
    let path = resolve_acl_file_path(engine)?;
    if engine.acl.users.is_passwordless() && !engine.cx.settings.requirepass.is_empty() {
        return Err(Error::new(
            "ERR The default user has 'nopass' despite requirepass, so the file would not load. Clear requirepass first.",
        ));
    }
    engine
        .platform
        .config
        .replace_file(&path, &engine.acl.users.format_acl_file())
        .map_err(|error| err!("cannot write {}: {error}", path.display()))?;
    engine.cx.reply.write_ok();
    Ok(())
}
