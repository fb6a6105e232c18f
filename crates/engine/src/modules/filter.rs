//! Command filters, which change requests before they are looked up.

use kvd_resp::{Args, OwnedArgs, encode_request};

use crate::{Engine, Pipeline};

impl Engine {
    /// Sets whether requests are passed to [`super::ModuleHost::filter_request`].
    pub fn set_has_command_filters(&mut self, has_filters: bool) {
        self.modules.has_filters = has_filters;
        self.cx.end_run();
    }

    /// Returns `None` if no filter applies. A master's requests have been filtered there.
    #[inline]
    pub(crate) fn filter_request(&mut self, request: Args) -> Option<OwnedArgs> {
        if !self.modules.has_filters || self.cx.is_from_master() || request.is_empty() {
            return None;
        }
        Some(self.modules.host?.filter_request(self, request))
    }

    /// Runs the first request of `pipeline` as the filters change it. Returns how many requests were consumed.
    #[cold]
    pub(crate) fn run_filtered_request(&mut self, pipeline: &Pipeline, batch_index: usize) -> usize {
        let request = (!pipeline.batch.is_empty()).then(|| pipeline.batch.get(0));
        let Some(request) = request.and_then(|request| self.filter_request(request)) else {
            return self.run_requests(pipeline, batch_index);
        };
        let mut filtered = Pipeline::new();
        filtered.key_layout = pipeline.key_layout;
        encode_request(filtered.batch.get_input(), request.as_args().iter());
        self.cx.db.shared_request = None;
        match filtered.parse(&self.table) {
            Ok(true) => self.run_requests(&filtered, batch_index),
            _ => {
                self.cx.reply.write_error("ERR a module's command filter has made the request invalid");
                1
            }
        }
    }
}
