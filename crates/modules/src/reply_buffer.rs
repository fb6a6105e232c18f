//! A reply that a module is writing.

use kvd_engine::{Engine, Error};
use kvd_resp::{DeferredHeader, Protocol, Reply};
use smallvec::SmallVec;

use crate::module::Module;

/// Writes the header of a collection with the given number of elements.
pub(crate) type HeaderWriter = fn(&mut Reply, usize);

pub(crate) struct ReplyBuffer {
    pub reply: Reply,
    /// The collections whose length the module has yet to set, the innermost last.
    postponed_headers: SmallVec<DeferredHeader, 4>,
    /// The errors that `errorstats` has yet to count.
    uncounted_errors: Vec<Error>,
    has_error: bool,
}

impl From<Reply> for ReplyBuffer {
    #[inline]
    fn from(reply: Reply) -> Self {
        Self { reply, postponed_headers: SmallVec::new(), uncounted_errors: Vec::new(), has_error: false }
    }
}

impl ReplyBuffer {
    pub fn new(protocol: Protocol) -> Self {
        Reply::new(protocol).into()
    }

    pub fn postpone_header(&mut self) {
        self.postponed_headers.push(self.reply.defer_header());
    }

    /// Returns false if no header is postponed.
    pub fn finish_header(&mut self, len: usize, write_header: HeaderWriter) -> bool {
        self.postponed_headers
            .pop()
            .map(|header| self.reply.finish_header(header, len, write_header))
            .is_some()
    }

    /// Notes that the reply has the error `text`. `is_counted` tells that `errorstats` has it already.
    pub fn record_error(&mut self, text: &[u8], is_counted: bool) {
        self.has_error = true;
        if !is_counted {
            self.uncounted_errors
                .push(Error::from_string(kvd_engine::parse::truncate_for_error(text).into()));
        }
    }

    /// Moves the replies of `source` to the end of this one. Returns false, and changes nothing, if `source` is
    /// incomplete or has another protocol.
    pub fn append(&mut self, source: &mut Self) -> bool {
        let protocol = self.reply.protocol;
        if source.reply.protocol != protocol || !source.postponed_headers.is_empty() {
            return false;
        }
        let mut source = std::mem::replace(source, Self::new(protocol));
        if self.reply.reserve_element(source.reply.bytes.len()) {
            self.reply.write_raw(&source.reply.bytes);
        }
        self.uncounted_errors.append(&mut source.uncounted_errors);
        self.has_error |= source.has_error;
        true
    }

    /// Takes the encoded reply, and returns it with whether it has an error.
    #[inline]
    pub fn finish(&mut self, engine: &mut Engine, module: &Module) -> (Reply, bool) {
        while self.finish_header(0, Reply::begin_array) {
            tracing::warn!("the module {} has not set the length of a postponed reply", module.name);
        }
        let has_error = std::mem::take(&mut self.has_error);
        if has_error {
            self.uncounted_errors.drain(..).for_each(|error| engine.count_module_error(&error));
        }
        let empty_reply = Reply::new(self.reply.protocol);
        (std::mem::replace(&mut self.reply, empty_reply), has_error)
    }
}
