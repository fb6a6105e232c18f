//! The samples of one scrape. Nothing is kept between scrapes.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

/// Pairs of a label's name and its value.
type Labels<'a> = &'a [(&'static str, &'a str)];

/// Collects samples in any order, and encodes them by metric.
#[derive(Debug, Default)]
pub struct Metrics {
    families: BTreeMap<&'static str, MetricFamily>,
}

#[derive(Debug)]
struct MetricFamily {
    help: &'static str,
    metric_type: MetricType,
    samples: Vec<Sample>,
}

#[derive(Debug)]
struct Sample {
    labels: Vec<(&'static str, String)>,
    value: f64,
}

impl Metrics {
    /// Adds a sample of the gauge `name`, which is given without the daemon's prefix.
    pub fn add_gauge(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: Labels,
        value: impl Into<f64>,
    ) {
        self.insert_sample(MetricType::Gauge, name, help, labels, value.into());
    }

    /// Adds a sample of a counter if `name` ends in `_total`, and otherwise of a gauge.
    pub fn add_sample(&mut self, name: &'static str, help: &'static str, labels: Labels, value: f64) {
        match name.strip_suffix("_total") {
            // The encoder appends the suffix again.
            Some(name) => self.insert_sample(MetricType::Counter, name, help, labels, value),
            None => self.add_gauge(name, help, labels, value),
        }
    }

    fn insert_sample(
        &mut self,
        metric_type: MetricType,
        name: &'static str,
        help: &'static str,
        labels: Labels,
        value: f64,
    ) {
        let family =
            self.families.entry(name).or_insert(MetricFamily { help, metric_type, samples: Vec::new() });
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        family.samples.push(Sample { labels, value });
    }

    /// Returns Prometheus's text format, with `prefix` before each metric's name.
    pub(super) fn encode_text(self, prefix: &str) -> String {
        let mut registry = Registry::with_prefix(prefix);
        registry.register_collector(Box::new(self));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("writing to a String cannot fail");
        text
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, family) in &self.families {
            let mut family_encoder =
                encoder.encode_descriptor(name, family.help, None, family.metric_type)?;
            for Sample { labels, value } in &family.samples {
                let mut sample_encoder = family_encoder.encode_family(labels)?;
                // A float would be encoded with a decimal point, which scripts that compare lines do not expect.
                let integer = *value as u64;
                match (family.metric_type, integer as f64 == *value) {
                    (MetricType::Counter, true) => {
                        sample_encoder.encode_counter::<NoLabelSet, _, u64>(&integer, None)
                    }
                    (MetricType::Counter, false) => {
                        sample_encoder.encode_counter::<NoLabelSet, _, u64>(value, None)
                    }
                    (_, true) => sample_encoder.encode_gauge(&integer),
                    (_, false) => sample_encoder.encode_gauge(value),
                }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_grouped_by_metric_with_escaped_labels() {
        let mut metrics = Metrics::default();
        metrics.add_sample("errors_total", "Errors.", &[("code", "a\"b\\c\nd")], 2.0);
        metrics.add_gauge("up", "Up.", &[], true);
        metrics.add_sample("errors_total", "Errors.", &[("code", "e")], 0.5);
        let expected = r#"# HELP kvd_errors_total Errors.
# TYPE kvd_errors_total counter
kvd_errors_total{code="a\"b\\c\nd"} 2
kvd_errors_total{code="e"} 0.5
# HELP kvd_up Up.
# TYPE kvd_up gauge
kvd_up 1
"#;
        assert_eq!(metrics.encode_text("kvd"), expected);
    }
}
