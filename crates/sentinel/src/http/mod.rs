//! The sentinel's metrics and status page. Neither needs the engine.

mod metrics;
mod overview;
mod page;

use kvd_failover::GroupStatus;
use kvd_runtime::http::{HttpHandler, HttpResponse, Metrics};

use crate::shared_state::Sentinel;

impl Sentinel {
    /// Locks the core for one group at a time, so that a failover never waits for the complete scan.
    fn for_each_group(&self, mut visit: impl FnMut(&GroupStatus)) {
        let names = Vec::from_iter(self.lock().0.groups.keys().cloned());
        for name in names {
            let (core, now) = self.lock();
            if let Ok(group) = core.monitor.get_group_status(now, &name) {
                visit(&group);
            }
        }
    }
}

impl HttpHandler for Sentinel {
    fn add_metrics(&self, metrics: &mut Metrics) {
        self.for_each_group(|group| metrics::add_group_metrics(metrics, group));
    }

    async fn handle_request(&self, path: &str, _query: &str) -> Option<HttpResponse> {
        Some(match path {
            "/" => {
                let id = self.lock().0.monitor.id();
                let mut sections = Vec::new();
                self.for_each_group(|group| sections.push(page::render_group(group, id)));
                HttpResponse::new("text/html; charset=utf-8", page::render_page(id, sections).into_string())
            }
            "/health/ready" => {
                let (core, now) = self.lock();
                HttpResponse::from_health(
                    core.monitor.check_ready(now).map_err(|(group, cause)| format!("group {group}: {cause}")),
                )
            }
            "/page.css" => HttpResponse::new("text/css; charset=utf-8", include_str!("page.css")),
            "/page.js" => HttpResponse::new("text/javascript; charset=utf-8", include_str!("page.js")),
            _ => return None,
        })
    }
}
