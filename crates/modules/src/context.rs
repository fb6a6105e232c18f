//! The context that most callbacks receive, and most API functions take.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use kvd_engine::{ClientId, Engine, LoadRequest, UserKey};
use kvd_resp::Protocol;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::access::with_engine;
use crate::api::commands::CommandDeclaration;
use crate::api::events::ContextState;
use crate::api::users::ModuleUser;
use crate::module::Module;
use crate::reply_buffer::ReplyBuffer;
use crate::string::ModuleString;

/// Frees an object of automatic memory management.
pub(crate) type Release = unsafe fn(*mut c_void);

/// Where a context's replies go.
pub(crate) enum ReplyTarget {
    Discarded,
    Owned(ReplyBuffer),
    /// The reply of a blocked client, which several contexts may write.
    Shared(Arc<Mutex<ReplyBuffer>>),
}

/// Why a context exists.
pub(crate) enum Purpose {
    Callback,
    Command(&'static CommandDeclaration),
    /// `OnLoad` is running.
    Load(Box<LoadRequest>),
    /// A command is asked for its keys. It adds the index and the flags of each.
    FindKeys(RefCell<Vec<(usize, c_int)>>),
    /// Like `FindKeys`, for channels.
    FindChannels(RefCell<Vec<(usize, c_int)>>),
}

#[repr(C)]
pub(crate) struct Context {
    /// A module finds all API functions through the first word of its first context.
    get_api: unsafe extern "C" fn(*const c_char, *mut *const c_void) -> c_int,
    module: Cell<&'static Module>,
    pub purpose: Purpose,
    pub db: Cell<usize>,
    /// It is valid only under the engine's lock, while that client exists.
    pub client: Cell<Option<ClientId>>,
    /// The client's CLIENT ID, or 0.
    pub client_number: Cell<u64>,
    argv: Cell<*const [*mut ModuleString]>,
    /// A bit for each argument that logs must not show. The highest bit stands for all further arguments.
    pub redacted_arguments: Cell<u64>,
    /// The user that `Call` checks permissions against, instead of the client's, and the module's pointer to it.
    pub user: RefCell<Option<(UserKey, *const ModuleUser)>>,
    pub reply: RefCell<ReplyTarget>,
    pub events: Cell<ContextState>,
    pub has_auto_memory: Cell<bool>,
    resources: RefCell<SmallVec<(*mut c_void, Release), 8>>,
}

impl Context {
    /// Creates a context for database 0, without a client. Its replies are discarded.
    #[inline]
    pub fn new(module: &'static Module) -> Self {
        Self::with_purpose(module, Purpose::Callback)
    }

    #[inline]
    pub fn with_purpose(module: &'static Module, purpose: Purpose) -> Self {
        Self {
            get_api: crate::api::get_api,
            module: module.into(),
            purpose,
            db: 0.into(),
            client: None.into(),
            client_number: 0.into(),
            argv: Cell::new(&[]),
            redacted_arguments: 0.into(),
            user: None.into(),
            reply: ReplyTarget::Discarded.into(),
            events: Cell::default(),
            has_auto_memory: false.into(),
            resources: SmallVec::new().into(),
        }
    }

    #[inline]
    pub fn module(&self) -> &'static Module {
        self.module.get()
    }

    pub fn set_module(&self, module: &'static Module) {
        self.module.set(module);
    }

    /// Whether it is a command's own context.
    #[inline]
    pub fn is_command(&self) -> bool {
        matches!(self.purpose, Purpose::Command(_))
    }

    /// The request, if the context has one.
    #[inline]
    pub fn argv(&self) -> &[*mut ModuleString] {
        // SAFETY: the guarantee of the caller of `set_argv`.
        unsafe { &*self.argv.get() }
    }

    /// # Safety
    ///
    /// The array and its strings stay valid while the context is used.
    #[inline]
    pub unsafe fn set_argv(&self, argv: *const [*mut ModuleString]) {
        self.argv.set(argv);
    }

    /// Like [`with_engine`], with this context's database selected.
    #[inline]
    pub fn with_engine<R>(&self, operation: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        with_engine(|engine| {
            let previous_db = engine.replace_selected_db(self.db.get());
            let result = operation(engine);
            engine.replace_selected_db(previous_db);
            result
        })
    }

    /// Runs `write` on the reply. Returns `None` if replies are discarded.
    #[inline]
    pub fn with_reply<R>(&self, write: impl FnOnce(&mut ReplyBuffer) -> R) -> Option<R> {
        match &mut *self.reply.borrow_mut() {
            ReplyTarget::Owned(buffer) => Some(write(buffer)),
            ReplyTarget::Shared(buffer) => Some(write(&mut buffer.lock())),
            ReplyTarget::Discarded => None,
        }
    }

    pub fn get_protocol(&self) -> Protocol {
        self.with_reply(|buffer| buffer.reply.protocol).unwrap_or_default()
    }

    /// Calls `release` on `pointer` when the context ends.
    #[inline]
    pub fn add_resource(&self, pointer: *mut c_void, release: Release) {
        self.resources.borrow_mut().push((pointer, release));
    }

    /// Like [`Context::add_resource`], if the module has enabled automatic memory management.
    #[inline]
    pub fn add_auto(&self, pointer: *mut c_void, release: Release) {
        if self.has_auto_memory.get() {
            self.add_resource(pointer, release);
        }
    }

    /// Undoes one [`Context::add_auto`]. Returns false if there is none for `pointer`.
    #[inline]
    pub fn remove_auto(&self, pointer: *mut c_void) -> bool {
        if !self.has_auto_memory.get() {
            return false;
        }
        let mut resources = self.resources.borrow_mut();
        // Modules free either the newest object or the oldest, so the search alternates between both ends.
        let len = resources.len();
        let mut indexes = (0..len.div_ceil(2)).flat_map(|offset| [len - 1 - offset, offset]);
        let Some(index) = indexes.find(|&index| resources[index].0 == pointer) else { return false };
        resources.swap_remove(index);
        true
    }

    /// Frees the resources, the newest first. A release may use the context and the engine.
    #[inline]
    pub fn release_resources(&self) {
        while let Some((pointer, release)) = self.pop_resource() {
            // SAFETY: `release` was registered for `pointer`, which the module has not freed since.
            unsafe { release(pointer) }
        }
    }

    #[inline]
    fn pop_resource(&self) -> Option<(*mut c_void, Release)> {
        self.resources.borrow_mut().pop()
    }

    /// Returns a new string, which automatic memory management frees.
    #[inline]
    pub fn create_string(&self, bytes: &[u8]) -> *mut ModuleString {
        self.adopt_string(ModuleString::create(bytes))
    }

    /// Gives one reference to `string` to automatic memory management, and returns `string`.
    #[inline]
    pub fn adopt_string(&self, string: *mut ModuleString) -> *mut ModuleString {
        // SAFETY: the context owns that reference until it calls this.
        self.add_auto(string.cast(), |pointer| unsafe { ModuleString::release(pointer.cast()) });
        string
    }
}

impl Drop for Context {
    #[inline]
    fn drop(&mut self) {
        self.release_resources();
    }
}

/// Returns a new string, which automatic memory management frees if there is a context.
#[inline]
pub(crate) fn create_string(ctx: Option<&Context>, bytes: &[u8]) -> *mut ModuleString {
    let string = ModuleString::create(bytes);
    ctx.map_or(string, |ctx| ctx.adopt_string(string))
}
