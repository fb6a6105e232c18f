//! The engine: the composition of all components, and their interface to the daemon.

use std::sync::Arc;

use kvd_config::Settings;
use kvd_resp::Reply;
use kvd_storage::rdb::LoadOptions;
use kvd_storage::{Keyspace, Prng};
use rand::{RngExt, SeedableRng};

use crate::acl::{Acl, PasswordHash, Users};
use crate::cluster::Router;
use crate::commands::info;
use crate::dispatch::admission::Admission;
use crate::dispatch::context::Context;
use crate::dispatch::prefetch::Prefetcher;
use crate::modules::ModuleState;
use crate::scripting::Scripting;
use crate::session::Sessions;
use crate::session::manager::SessionManager;
use crate::stats::Stats;
use crate::{Client, ClientId, ClientKind, CommandTable, Db, Host, Libraries, Platform, Role};

/// Which daemon embeds the engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EngineMode {
    /// `kvd`, with all commands.
    Server,
    /// `kvsentinel`, with only the commands that have the `sentinel` flag.
    Sentinel,
}

/// Runs commands, one at a time. Each field is a component that owns its state.
///
/// The handler of a data command receives only `cx`. The handlers of connection, ACL, scripting and admin
/// commands receive the engine.
pub struct Engine {
    pub(crate) cx: Context,
    pub(crate) table: Arc<CommandTable>,
    pub(crate) prefetcher: Prefetcher,
    pub(crate) admission: Admission,
    /// Set in cluster mode.
    pub(crate) router: Option<Box<Router>>,
    pub(crate) sessions: Sessions,
    pub(crate) acl: Acl,
    pub(crate) scripting: Scripting,
    pub(crate) modules: ModuleState,
    pub(crate) stats: Stats,
    pub(crate) platform: Platform,
    pub(crate) host: Host,
    run_id: String,
}

impl Engine {
    /// Creates an empty master with only the default user. `seed` determines all of its random choices.
    pub fn new(mut settings: Settings, table: Arc<CommandTable>, platform: Platform, seed: [u8; 32]) -> Self {
        let mut rng = Prng::from_seed(seed);
        settings.cluster_enabled &= table.mode == EngineMode::Server;
        let db = Db::new(&settings, Prng::from_rng(&mut rng));
        let mut engine = Self {
            acl: Acl::new(Users::new(&table, &settings)),
            router: settings.cluster_enabled.then(|| Box::new(Router::new())),
            cx: Context::new(db, rng, settings),
            prefetcher: Prefetcher::default(),
            admission: Admission::default(),
            sessions: Sessions::default(),
            scripting: Scripting::default(),
            modules: ModuleState::default(),
            stats: Stats::new(&table, platform.clock.unix_millis()),
            table,
            platform,
            host: Host::default(),
            run_id: String::new(),
        };
        engine.run_id = engine.generate_id();
        engine.stats.start_timer(&mut engine.cx.db, &*engine.platform.clock);
        engine.update_settings(|_| ());
        engine
    }

    /// Connects the engine to its daemon. Call it before clients connect.
    pub fn set_host(&mut self, host: Host) {
        self.host = host;
    }

    /// Returns the mode that HELLO and INFO print.
    pub(crate) fn get_mode_name(&self) -> &'static str {
        match self.table.mode {
            EngineMode::Server if self.router.is_some() => "cluster",
            EngineMode::Server => "standalone",
            EngineMode::Sentinel => "sentinel",
        }
    }

    /// The services of the process.
    pub fn platform(&self) -> &Platform {
        &self.platform
    }

    /// The databases and the replication stream.
    #[inline]
    pub fn db(&self) -> &Db {
        &self.cx.db
    }

    /// For snapshots, replication, and daemon commands that access keys.
    #[inline]
    pub fn db_mut(&mut self) -> &mut Db {
        &mut self.cx.db
    }

    /// The role, the loading state and the other conditions under which commands are admitted.
    #[inline]
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// For reporting the state of loading and persistence.
    pub fn admission_mut(&mut self) -> &mut Admission {
        &mut self.admission
    }

    /// Shorthand for [`Admission::role`].
    pub fn role(&self) -> Role {
        self.admission.role()
    }

    /// Shorthand for [`Admission::is_loading`].
    pub fn is_loading(&self) -> bool {
        self.admission.is_loading()
    }

    /// Borrows the components that registering, unblocking and closing connections involve.
    pub fn sessions(&mut self) -> SessionManager<'_> {
        let Self { sessions, cx, stats, acl, table, platform, .. } = self;
        SessionManager { sessions, cx, stats, acl, table, platform }
    }

    /// The client whose command is running.
    #[inline]
    pub fn client(&self) -> &Client {
        &self.sessions.clients[self.cx.client_id()]
    }

    /// The client whose command is running.
    #[inline]
    pub fn client_mut(&mut self) -> &mut Client {
        &mut self.sessions.clients[self.cx.client_id()]
    }

    /// Returns the registered client `id`.
    pub fn get_client(&self, id: ClientId) -> &Client {
        &self.sessions.clients[id]
    }

    /// Yields the CLIENT SETNAME name of each subscriber of `channel`.
    pub fn iter_subscriber_names(&self, channel: &[u8]) -> impl Iterator<Item = &str> {
        let Sessions { subscribers, clients, .. } = &self.sessions;
        subscribers.iter_channel_subscribers(channel).map(|id| clients[id].name.as_str())
    }

    /// Whether any reply to an ordinary client is held, or not yet written to its socket. It visits every client.
    pub fn has_unsent_replies(&self) -> bool {
        let mut clients = self.sessions.clients.iter().map(|(_, client)| client);
        clients.any(|client| client.kind == ClientKind::Normal && client.mailbox.count_pending_bytes() > 0)
    }

    /// The running command's output.
    pub fn reply(&mut self) -> &mut Reply {
        &mut self.cx.reply
    }

    /// Forty hex digits that identify this run of the process.
    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// Returns forty random hex digits.
    pub fn generate_id(&mut self) -> String {
        self.cx.rng.random::<[u8; 20]>().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The current settings. Their `user` lines are those of startup.
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.cx.settings
    }

    /// Changes the settings, and applies them to every component.
    pub fn update_settings(&mut self, update: impl FnOnce(&mut Settings)) {
        let Context { settings, db, .. } = &mut self.cx;
        update(settings);
        db.apply_settings(settings);
        self.admission.apply_settings(settings);
        self.sessions.clients.apply_settings(settings);
        self.stats.apply_settings(settings, db.now);
    }

    /// Sets the master's major and minor `redis_version`, for the commands whose effect depends on it.
    pub fn set_master_release(&mut self, release: Option<(u32, u32)>) {
        self.cx.master_release = release;
    }

    /// Returns the settings to write to the config file, with lines for the current users and roles.
    pub fn build_settings_to_store(&self) -> Settings {
        let mut settings = self.acl.users.to_settings(&self.table, &self.cx.settings);
        self.modules.settings.map_or_default(|hooks| hooks.collect_stored_values()).store_in(&mut settings);
        settings
    }

    /// Replaces all users, and closes the connections that lose their user.
    pub fn set_users(&mut self, users: Users) {
        self.acl.users.replace_with(users);
        self.apply_users();
    }

    /// Returns the [`crate::hash_password`] of each password of a user, or none if the user does not exist.
    pub fn get_password_hashes(&self, user_name: &[u8]) -> &[PasswordHash] {
        self.acl.get_password_hashes(user_name)
    }

    /// Returns the options for a snapshot that starts to load now. A replica keeps expired keys until its
    /// master deletes them.
    pub fn build_load_options(&self) -> LoadOptions {
        self.cx.db.build_load_options(self.role() == Role::Master)
    }

    /// Creates an empty keyspace for [`Engine::replace_keyspace`].
    pub fn create_keyspace(&self) -> Keyspace {
        let keyspace = self.cx.db.keyspace();
        Keyspace::with_layout(keyspace.databases().len(), keyspace.layout())
    }

    /// Replaces all keys with a `keyspace` that was loaded without the engine's lock.
    pub fn replace_keyspace(&mut self, keyspace: Keyspace) {
        self.cx.db.replace_keyspace(keyspace, |id| self.sessions.clients.mark_dirty(id));
        self.sessions.invalidate_tracked_keys();
    }

    /// Replaces all function libraries with `libraries` that were loaded without the engine's lock.
    pub fn replace_libraries(&mut self, libraries: Libraries) {
        self.scripting.replace_libraries(libraries, &mut self.cx.db);
    }

    /// Returns the source code of each function library, for a snapshot.
    pub fn collect_library_sources(&self) -> Vec<Vec<u8>> {
        self.scripting.collect_library_sources()
    }

    /// Builds the text of INFO from the sections whose title satisfies `is_selected`.
    pub fn build_info_text(&self, is_selected: impl Fn(&str) -> bool) -> String {
        info::build_info_text(self, is_selected)
    }

    /// Resets the counters of INFO, including those of the process and the daemon.
    pub fn reset_stats(&mut self) {
        self.stats.reset_counters(&self.table);
        self.cx.db.reset_stats();
        self.acl.reset_stats();
        self.platform.process.reset_stats();
        if let Some(source) = self.host.info_source() {
            source.reset_stats();
        }
    }
}
