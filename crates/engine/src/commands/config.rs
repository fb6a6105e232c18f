//! CONFIG.

use kvd_config::{ListedName, Settings};
use kvd_resp::Args;
use smallvec::SmallVec;

use super::client::define_connection_command;
use crate::{ClientId, Command, Context, Engine, Error, Glob, Result, err};

type ListedNames = SmallVec<ListedName, 8>;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[Command::container("config", &[
    define_connection_command("get", -3, get).admin().preserves_admission().batch_timed().doc("parameter [parameter ...]", "Returns the settings that match."),
    define_connection_command("set", -4, set).admin().secret_args(find_secret_positions).doc("parameter value [parameter value ...]", "Changes settings atomically."),
    define_connection_command("rewrite", 2, rewrite).admin().doc("", "Writes the current settings to the config file."),
    define_connection_command("store", -3, store).admin().doc("parameter [parameter ...]", "Makes the current values of settings last across restarts."),
    define_connection_command("resetstat", 2, resetstat).admin().doc("", "Resets the counters of INFO."),
]).doc("", "Reads and changes settings.")];

/// An unknown name is treated as a secret: it may be a misspelled `requirepass`, or part of an unquoted
/// password.
fn find_secret_positions(args: Args) -> Vec<usize> {
    let is_secret = |&index: &usize| match index % 2 {
        0 => index > 2 && !Settings::is_known(&args[index]),
        _ => Settings::is_secret(&args[index - 1]) || !Settings::is_known(&args[index - 1]),
    };
    (2..args.len()).filter(is_secret).collect()
}

fn get(engine: &mut Engine, args: Args) -> Result {
    let patterns = args.skip(2);
    let builtin_names = engine.find_builtin_settings(patterns.iter());
    let module_pairs = engine.get_module_settings(patterns.iter());
    let Context { reply, settings, .. } = &mut engine.cx;
    reply.begin_map(builtin_names.len() + module_pairs.len());
    for listed in builtin_names {
        reply.write_bulk(listed.name);
        reply.write_bulk(listed.format_value(settings));
    }
    for (name, value) in module_pairs {
        reply.write_bulk(name);
        reply.write_bulk(value);
    }
    Ok(())
}

fn set(engine: &mut Engine, args: Args) -> Result {
    if args.len() % 2 == 1 {
        return Err(Error::SYNTAX);
    }
    let pairs = Vec::from_iter(args.skip(2).iter_pairs());
    engine.set_settings(&pairs, Some(engine.cx.client_id()))?;
    engine.cx.reply.write_ok();
    Ok(())
}

impl Engine {
    /// Returns the settings of the server and of its modules that match one of the glob `patterns`.
    pub fn get_settings(&self, patterns: &[&[u8]]) -> Vec<(String, Vec<u8>)> {
        let builtin_pairs = (self.find_builtin_settings(patterns.iter().copied()).into_iter())
            .map(|listed| (listed.name.into(), listed.format_value(&self.cx.settings).into_owned()));
        builtin_pairs.chain(self.get_module_settings(patterns.iter().copied())).collect()
    }

    /// Returns each of the server's own names that matches one of `patterns`, in ascending order.
    fn find_builtin_settings<'a>(&self, patterns: impl Iterator<Item = &'a [u8]>) -> ListedNames {
        let mut names = ListedNames::new();
        for pattern in patterns {
            let mut pattern = SmallVec::<u8, 64>::from(pattern);
            pattern.make_ascii_lowercase();
            let prefix = Glob::find_literal_prefix(&pattern);
            let candidates = ListedName::iter_with_prefix(prefix);
            let previous_len = names.len();
            if prefix.len() == pattern.len() {
                names.extend(candidates.take(1).filter(|listed| listed.name.len() == prefix.len()));
            } else {
                let glob = Glob::new(&pattern);
                names.extend(candidates.filter(|listed| glob.matches(listed.name.as_bytes())));
            }
            if previous_len > 0 && names.len() > previous_len {
                names.sort_by_key(|listed| listed.name);
                names.dedup_by_key(|listed| listed.name);
            }
        }
        names.retain(|listed| !self.is_module_setting(listed.name.as_bytes()));
        names
    }

    fn get_module_settings<'a>(&self, patterns: impl Iterator<Item = &'a [u8]>) -> Vec<(String, Vec<u8>)> {
        (self.modules.settings.filter(|hooks| !hooks.is_empty())).map_or_default(|hooks| {
            hooks.get_settings(&Vec::from_iter(patterns.map(<[u8]>::to_ascii_lowercase)))
        })
    }

    /// Applies all of `pairs` or none, on behalf of `client` or else of the server.
    pub fn set_settings(&mut self, pairs: &[(&[u8], &[u8])], client: Option<ClientId>) -> Result {
        let is_local = client.is_none_or(|id| self.sessions.clients[id].peer.is_local);
        let (module_pairs, builtin_pairs): (Vec<_>, Vec<_>) =
            pairs.iter().partition(|(name, _)| self.is_module_setting(name));
        match self.modules.settings.filter(|_| !module_pairs.is_empty()) {
            None => self.set_builtin_settings(pairs, is_local)?,
            Some(hooks) => {
                let allows_protected = self.cx.settings.enable_protected_configs.allows(is_local);
                let old_values = hooks
                    .set_settings(self, &module_pairs, allows_protected)
                    .map_err(|error| err!("{error}"))?;
                if let Err(cause) = self.set_builtin_settings(&builtin_pairs, is_local) {
                    let old_pairs =
                        module_pairs.iter().zip(&old_values).map(|(pair, value)| (pair.0, &value[..]));
                    if let Err(error) = hooks.set_settings(self, &Vec::from_iter(old_pairs), true) {
                        tracing::warn!("cannot restore the previous values: {error}");
                    }
                    return Err(cause);
                }
            }
        }
        if let Some(listener) = self.host.listener() {
            listener.on_settings_changed(self);
        }
        self.emit_event(crate::ServerEvent::SettingsChanged(
            pairs.iter().map(|(name, _)| name.to_ascii_lowercase()).collect(),
        ));
        Ok(())
    }

    fn is_module_setting(&self, name: &[u8]) -> bool {
        self.modules.settings.is_some_and(|hooks| hooks.has_setting(name))
    }

    fn set_builtin_settings(&mut self, pairs: &[(&[u8], &[u8])], is_local: bool) -> Result {
        let mut new_settings = self.cx.settings.clone();
        new_settings
            .check_protected(pairs, is_local)
            .and_then(|()| new_settings.set(pairs))
            .map_err(|error| err!("{error}"))?;
        self.platform
            .config
            .apply_settings(&self.cx.settings, &new_settings, pairs)
            .map_err(|cause| err!("CONFIG SET failed - {cause}"))?;
        // Setting the same password again must restore it if ACL SETUSER has removed it.
        let sets_requirepass = pairs.iter().any(|(name, _)| name.eq_ignore_ascii_case(b"requirepass"));
        let has_new_password = new_settings.requirepass != self.cx.settings.requirepass
            || sets_requirepass && self.acl.users.is_passwordless();
        self.update_settings(|settings| *settings = new_settings);
        if has_new_password {
            self.acl.users.set_default_password(&self.cx.settings.requirepass);
            self.apply_users();
        }
        Ok(())
    }
}

fn rewrite(engine: &mut Engine, _: Args) -> Result {
    engine
        .platform
        .config
        .rewrite_config(&engine.build_settings_to_store())
        .map_err(|cause| err!("{cause}"))?;
    engine.cx.reply.write_ok();
    Ok(())
}

fn store(engine: &mut Engine, args: Args) -> Result {
    let mut changes = Vec::new();
    for name in args.skip(2).iter() {
        let Ok([(name, value)]) = <[_; 1]>::try_from(engine.get_settings(&[name])) else {
            return Err(err!("'{}' is not the name of one setting", crate::parse::truncate_for_error(name)));
        };
        if Settings::needs_restart(&Settings::get_canonical_name(name.as_bytes())) {
            return Err(err!("'{name}' can be changed lastingly only in the config file"));
        }
        changes.push(kvd_config::StoredChange::for_setting(name.as_bytes(), value));
    }
    engine.store_changes(&changes)
}

fn resetstat(engine: &mut Engine, _: Args) -> Result {
    engine.reset_stats();
    engine.cx.reply.write_ok();
    Ok(())
}
