//! The settings of both daemons, loaded from redis.conf syntax, YAML and command-line flags.
//!
//! Each syntax is parsed into the same directives, which [`load_config`] applies in order using one table of
//! settings. The same table implements [`Settings::get`], [`Settings::set`] and the rewrite methods of
//! [`Config`]. To add a setting, add an entry to `settings.rs`.

#![warn(missing_docs)]

mod classification;
mod codecs;
mod command_line;
mod directive;
mod drift;
mod error;
mod events;
mod listing;
mod load;
#[cfg(test)]
mod manual;
mod module_configs;
mod overrides;
mod redis_conf;
mod rewrite;
mod sentinel;
mod settings;
mod table;
mod types;
mod unused;
mod yaml;

pub use directive::Origin;
pub use drift::{Drift, DriftSeverity, Load, ReplicaDrift, ServerProfile, UserDefinition};
pub use error::{ConfigError, DirectiveError, ScriptError, SetError, ValueError};
pub use events::EventClasses;
pub use kvd_endpoint::{AddressError, Endpoint};
pub use listing::ListedName;
pub use load::{Config, Program, load_config, load_reported_settings, read_file};
pub use module_configs::{ModuleConfigs, ModuleSyntax, ModuleValue, ValueType, is_module_config_name};
pub use overrides::{ChangeScope, StoredChange};
pub use sentinel::{GroupSettings, SentinelSettings};
pub use settings::{BUS_PORT_OFFSET, Settings};
pub use types::{
    Bind, BindAddress, BufferLimit, BufferLimits, CertificateField, ClientCertificates, EndpointType,
    EvictionPolicy, Facility, FeatureAccess, Fsync, KnownSentinel, LogFormat, LogLevel, MemoryLimit,
    NoFailover, PubsubDefault, SaveRule, Supervision,
};

/// One argument of a directive.
type Arg = Vec<u8>;
/// The arguments of one directive.
type ArgList = Vec<Arg>;

fn to_arg(value: impl ToString) -> Arg {
    value.to_string().into_bytes()
}

fn to_text(arg: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(arg)
}
