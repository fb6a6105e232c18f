//! The settings that modules register, as CONFIG sees them. The modules store their values.

use kvd_config::{ModuleConfigs, SetError};

use crate::Engine;

/// Reads and changes the settings of the loaded modules. Names are case-insensitive.
pub trait ModuleSettings: Sync {
    /// Whether no module has registered a setting.
    fn is_empty(&self) -> bool;

    /// Whether a module has registered `name`. It then replaces a built-in setting of that name.
    fn has_setting(&self, name: &[u8]) -> bool;

    /// Returns the names that match one of the glob `patterns`, which are in lower case, with their values.
    fn get_settings(&self, patterns: &[Vec<u8>]) -> Vec<(String, Vec<u8>)>;

    /// Applies all of `pairs` or none, and returns the previous value of each.
    fn set_settings(
        &self,
        engine: &mut Engine,
        pairs: &[(&[u8], &[u8])],
        allows_protected: bool,
    ) -> Result<Vec<Vec<u8>>, SetError>;

    /// Returns the values that the config file needs.
    fn collect_stored_values(&self) -> ModuleConfigs;
}
