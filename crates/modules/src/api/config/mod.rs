//! The settings of modules: their initial values, and `CONFIG GET`, `SET` and `REWRITE`.

mod access;
mod registration;
mod setting;

use std::collections::BTreeMap;
use std::sync::Arc;

use kvd_config::{DirectiveError, ModuleConfigs, ModuleValue, SetError};
use kvd_engine::{Glob, ModuleSettings};
use parking_lot::Mutex;

use self::setting::{DENY_LOADING, HIDDEN, IMMUTABLE, PROTECTED, Setting};
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "RegisterBoolConfig" => registration::register_boolean,
        "RegisterStringConfig" => registration::register_string,
        "RegisterEnumConfig" => registration::register_enumeration,
        "RedisModule_RegisterNumericConfig" => registration::register_signed::<false>,
        "ValkeyModule_RegisterNumericConfig" => registration::register_signed::<true>,
        "RegisterUnsignedNumericConfig" => registration::register_unsigned,
        "LoadDefaultConfigs" => load_defaults,
        "LoadConfigs" => load_initial_values,
        "ConfigIteratorCreate" => access::create_iterator,
        "ConfigIteratorNext" => access::advance_iterator,
        "ConfigIteratorRelease" => access::free_iterator,
        "ConfigGetType" => access::get_type,
        "ConfigGet" => access::get_string,
        "ConfigGetBool" => access::get_boolean,
        "ConfigGetEnum" => access::get_enumeration,
        "ConfigGetNumeric" => access::get_number,
        "ConfigSet" => access::set_string,
        "ConfigSetBool" => access::set_boolean,
        "ConfigSetEnum" => access::set_enumeration,
        "ConfigSetNumeric" => access::set_number,
    },
    check_loaded: |_, module| check_loaded(module),
    on_unload: |_, module| {
        SETTINGS.lock().retain(|setting| setting.module.id != module.id);
        LOAD_STAGES.lock().remove(&module.id);
    },
    ..Subject::EMPTY
};

/// In the order of their registration.
static SETTINGS: Mutex<Vec<Arc<Setting>>> = Mutex::new(Vec::new());
/// By module id.
static LOAD_STAGES: Mutex<BTreeMap<u64, LoadStage>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, PartialEq)]
enum LoadStage {
    /// The module may since have changed the defaults, for example from its arguments.
    DefaultsLoaded,
    Complete,
}

fn find_setting(name: &[u8]) -> Option<Arc<Setting>> {
    SETTINGS.lock().iter().find(|setting| setting.has_name(name)).cloned()
}

/// Returns a copy, so that no lock is held during a callback.
fn list_settings() -> Vec<Arc<Setting>> {
    SETTINGS.lock().clone()
}

fn get_load_stage(module: &Module) -> Option<LoadStage> {
    LOAD_STAGES.lock().get(&module.id).copied()
}

extern "C" fn load_defaults(ctx: &Context) -> c_int {
    to_status(
        get_load_stage(ctx.module()).is_none() && load_settings(ctx.module(), LoadStage::DefaultsLoaded),
    )
}

extern "C" fn load_initial_values(ctx: &Context) -> c_int {
    to_status(load_settings(ctx.module(), LoadStage::Complete))
}

/// Returns whether the module has accepted every value.
fn load_settings(module: &Module, stage: LoadStage) -> bool {
    let has_defaults = get_load_stage(module).is_some();
    let load_setting = |engine: &mut Engine, setting: &Setting| {
        let directive = (stage == LoadStage::Complete).then(|| take_directive(engine, setting)).flatten();
        match directive.map(|directive| setting.initial_directive.get_or_init(|| directive)) {
            Some((_, text)) => setting.set_value(engine, &setting.definition.syntax.parse(text)?),
            None if has_defaults => Ok(()),
            None => setting.set_value(engine, &setting.definition.default),
        }
    };
    let load_all = |engine: &mut Engine| {
        list_settings().iter().filter(|setting| setting.module.id == module.id).all(|setting| {
            let log_error = |error: &DirectiveError| {
                tracing::warn!("Issue during loading of configuration {} : {error}", setting.names[0])
            };
            load_setting(engine, setting).inspect_err(log_error).is_ok()
        })
    };
    let is_loaded = module.is_loading() && with_engine(load_all) == Some(true);
    if is_loaded {
        LOAD_STAGES.lock().insert(module.id, stage);
    }
    is_loaded
}

/// Removes the directives for `setting` from the arguments of `MODULE LOADEX` and from the settings that were
/// loaded at startup, and returns the one that takes precedence.
fn take_directive(engine: &mut Engine, setting: &Setting) -> Option<(String, Vec<u8>)> {
    let mut directives = Vec::new();
    engine.update_settings(|settings| {
        for name in setting.names.iter().rev().map(|name| name.to_ascii_lowercase()) {
            let text = settings.module_configs.0.remove(&name).or_else(|| settings.get_changed_value(&name));
            directives.extend(text.map(|text| (name, text)));
        }
    });
    let mut arguments = setting.module.load_configs.lock();
    let matching_arguments = arguments.extract_if(.., |(name, _)| setting.has_name(name));
    let last_argument = matching_arguments.last();
    last_argument
        .map(|(name, text)| (String::from_utf8_lossy(&name).to_lowercase(), text))
        .or(directives.pop())
}

fn check_loaded(module: &Module) -> Result<(), String> {
    let has_settings = SETTINGS.lock().iter().any(|setting| setting.module.id == module.id);
    if has_settings && get_load_stage(module) != Some(LoadStage::Complete) {
        return Err(
            "Module Configurations were not set, likely a missing LoadConfigs call. Unloading the module."
                .into(),
        );
    }
    match module.load_configs.lock().first() {
        // With a missing argument, the name may be a secret value.
        Some((name, _)) if name.contains(&b'.') => {
            Err(format!("module {} has no setting '{}'", module.name, name.escape_ascii()))
        }
        Some(_) => Err(format!("a CONFIG argument names no setting of module {}", module.name)),
        None => Ok(()),
    }
}

/// A setting in a `CONFIG SET`.
struct Assignment {
    setting: Arc<Setting>,
    old_value: ModuleValue,
    new_value: ModuleValue,
}

fn make_rejection(setting: &Setting, reason: DirectiveError) -> SetError {
    SetError::Rejected { name: setting.names[0].clone(), reason }
}

/// Calls each distinct apply callback of `assignments` once.
fn apply_assignments(engine: &mut Engine, assignments: &[&Assignment]) -> Result<(), SetError> {
    let mut applied_keys = Vec::new();
    for Assignment { setting, .. } in assignments {
        if !applied_keys.contains(&setting.get_apply_key()) {
            applied_keys.push(setting.get_apply_key());
            setting.apply(engine).map_err(|reason| make_rejection(setting, reason))?;
        }
    }
    Ok(())
}

fn restore_old_values(engine: &mut Engine, assignments: &[&Assignment]) {
    for Assignment { setting, old_value, .. } in assignments {
        if let Err(error) = setting.set_value(engine, old_value) {
            tracing::warn!("cannot restore {} after a failed CONFIG SET: {error}", setting.names[0]);
        }
    }
}

pub(crate) struct RegisteredSettings;

impl ModuleSettings for RegisteredSettings {
    fn is_empty(&self) -> bool {
        SETTINGS.lock().is_empty()
    }

    fn has_setting(&self, name: &[u8]) -> bool {
        find_setting(name).is_some()
    }

    fn get_settings(&self, patterns: &[Vec<u8>]) -> Vec<(String, Vec<u8>)> {
        let globs = Vec::from_iter(patterns.iter().map(|pattern| Glob::new(pattern)));
        let mut pairs = Vec::new();
        for setting in list_settings() {
            let is_match = |name: &&String| {
                let name = name.to_ascii_lowercase().into_bytes();
                patterns.contains(&name)
                    || !setting.has_flag(HIDDEN) && globs.iter().any(|glob| glob.matches(&name))
            };
            pairs.extend(
                setting.names.iter().filter(is_match).map(|name| (name.clone(), setting.format_value())),
            );
        }
        pairs
    }

    fn set_settings(
        &self,
        engine: &mut Engine,
        pairs: &[(&[u8], &[u8])],
        allows_protected: bool,
    ) -> Result<Vec<Vec<u8>>, SetError> {
        let mut assignments: Vec<Assignment> = Vec::new();
        for &(name, text) in pairs {
            let setting =
                find_setting(name).ok_or_else(|| SetError::Unknown(name.escape_ascii().to_string()))?;
            let new_value = if setting.has_flag(IMMUTABLE) {
                Err(DirectiveError::Immutable)
            } else if setting.has_flag(PROTECTED) && !allows_protected {
                Err(DirectiveError::Protected)
            } else if setting.has_flag(DENY_LOADING) && engine.is_loading() {
                Err(DirectiveError::Module("can't set it while the dataset is loading".into()))
            } else if assignments.iter().any(|other| Arc::ptr_eq(&other.setting, &setting)) {
                Err(DirectiveError::Duplicate)
            } else {
                setting.definition.syntax.parse(text)
            };
            let new_value = new_value.map_err(|reason| make_rejection(&setting, reason))?;
            assignments.push(Assignment { old_value: setting.get_value(), setting, new_value });
        }
        let changes = Vec::from_iter(
            assignments.iter().filter(|assignment| assignment.old_value != assignment.new_value),
        );
        for (index, Assignment { setting, new_value, .. }) in changes.iter().enumerate() {
            if let Err(reason) = setting.set_value(engine, new_value) {
                restore_old_values(engine, &changes[..index]);
                return Err(make_rejection(setting, reason));
            }
        }
        if let Err(error) = apply_assignments(engine, &changes) {
            restore_old_values(engine, &changes);
            if let Err(error) = apply_assignments(engine, &changes) {
                tracing::warn!("cannot apply the previous values: {error}");
            }
            return Err(error);
        }
        let format_old_value =
            |assignment: &Assignment| assignment.setting.definition.syntax.format(&assignment.old_value);
        Ok(assignments.iter().map(format_old_value).collect())
    }

    /// A directive whose value is still current keeps its spelling.
    fn collect_stored_values(&self) -> ModuleConfigs {
        let build_directive = |setting: Arc<Setting>| {
            let (syntax, value) = (&setting.definition.syntax, setting.get_value());
            match setting.initial_directive.get() {
                Some((name, text))
                    if syntax.parse(text).is_ok_and(|initial_value| initial_value == value) =>
                {
                    Some((name.clone(), text.clone()))
                }
                Some((name, _)) => Some((name.clone(), syntax.format(&value))),
                None if value == setting.definition.default => None,
                None => Some((setting.names[0].to_ascii_lowercase(), syntax.format(&value))),
            }
        };
        ModuleConfigs(list_settings().into_iter().filter_map(build_directive).collect())
    }
}
