//! The table of the workloads, and its chart.

use std::collections::BTreeMap;

use maud::html;

use crate::compute_median;
use crate::sampling::Sample;

pub const LEGEND: &str = "\
ns: server CPU per command; for a replicated workload, the elapsed time per write. A peer without it lacks a command.
Ratio: the better peer's ns divided by kvd's. p99: of the time from sending a pipeline to its last reply.
Engine share: the part of kvd's CPU time that it spends executing commands.";

pub fn format_heading<'a>(programs: impl ExactSizeIterator<Item = &'a str>) -> String {
    let separator = "--:|".repeat(programs.len() + 5);
    let costs = String::from_iter(programs.map(|name| format!(" {name}, ns |")));
    format!(
        "| Workload |{costs} Ratio | kvd, k/s | kvd p99, µs | Peer p99, µs | Engine share |\n|---|{separator}"
    )
}

/// The cells after a workload's name, and its ratio. kvd's samples come first.
pub fn format_row(programs: &[Vec<Sample>], compares_rates: bool) -> (String, Option<f64>) {
    let compute_medians = |metric: fn(&Sample) -> f64| {
        Vec::from_iter(programs.iter().map(|samples| compute_median(samples.iter().map(metric).collect())))
    };
    let find_best_peer =
        |values: &[f64]| values[1..].iter().copied().filter(|value| !value.is_nan()).reduce(f64::min);
    let costs =
        compute_medians(if compares_rates { |sample| 1e9 / sample.rate } else { |sample| sample.cpu_ns });
    let ratio = find_best_peer(&costs).map(|peer| peer / costs[0]);
    let latencies = compute_medians(|sample| sample.p99_us);
    let engine_percent = compute_medians(|sample| 100.0 * sample.engine_ns / sample.cpu_ns)[0];
    let format_integer = |value: f64| (!value.is_nan()).then(|| format!("{value:.0}"));
    let cells = costs.iter().copied().map(format_integer).chain([
        ratio.map(|ratio| format!("{ratio:.2}")),
        format_integer(compute_medians(|sample| sample.rate / 1e3)[0]),
        format_integer(latencies[0]),
        find_best_peer(&latencies).and_then(format_integer),
        (engine_percent > 0.0).then(|| format!("{engine_percent:.0}%")),
    ]);
    (cells.map(|cell| format!(" {} |", cell.unwrap_or_default())).collect(), ratio)
}

/// The ratios by family, which is the first word of a workload's name.
#[derive(Default)]
pub struct Ratios(BTreeMap<&'static str, Vec<(&'static str, f64)>>);

fn compute_geometric_mean<'a>(ratios: impl Iterator<Item = &'a (&'a str, f64)> + Clone) -> f64 {
    (ratios.clone().map(|(_, ratio)| ratio.ln()).sum::<f64>() / ratios.count() as f64).exp()
}

impl Ratios {
    pub fn add(&mut self, workload: &'static str, ratio: f64) {
        self.0.entry(workload.split('-').next().unwrap_or_default()).or_default().push((workload, ratio));
    }

    pub fn format_summary(&self) -> Option<String> {
        let families = self
            .0
            .iter()
            .map(|(family, ratios)| format!("{family} {:.2}", compute_geometric_mean(ratios.iter())));
        let overall_mean = compute_geometric_mean(self.0.values().flatten());
        let families = Vec::from_iter(families).join(", ");
        (!self.0.is_empty()).then(|| format!("Geometric means: {overall_mean:.2} in all; {families}."))
    }

    /// An SVG with a bar for each family's mean, and a dot for each workload.
    pub fn render_chart(&self) -> String {
        const ROW_HEIGHT: usize = 20;
        const TOP_MARGIN: usize = 56;
        const MAX_RATIO: u8 = 5;
        let to_x = |ratio: f64| (100.0 + 120.0 * ratio.min(MAX_RATIO.into())).round();
        let mut families = Vec::from_iter(
            self.0.iter().map(|(name, ratios)| (name, ratios, compute_geometric_mean(ratios.iter()))),
        );
        families.sort_by(|a, b| b.2.total_cmp(&a.2));
        let width = to_x(MAX_RATIO.into()) + 20.0;
        let height = TOP_MARGIN + families.len() * ROW_HEIGHT + 10;
        let chart = html! {
            svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height) font-family="sans-serif" font-size="12" {
                rect width="100%" height="100%" fill="white" {}
                text x="10" y="20" font-size="14" {
                    "kvd's speed relative to the better peer. Bars are geometric means, and dots are workloads."
                }
                @for (row_index, (name, workloads, mean)) in families.iter().enumerate() {
                    @let y = TOP_MARGIN + row_index * ROW_HEIGHT;
                    text x=(to_x(0.0) - 8.0) y=(y + 12) text-anchor="end" { (name) }
                    rect x=(to_x(0.0)) y=(y) width=(to_x(*mean) - to_x(0.0)) height="16" fill="#b9d3ee" {}
                    @for (workload, ratio) in *workloads {
                        circle cx=(to_x(*ratio)) cy=(y + 8) r="3" fill=(if *ratio < 1.0 { "#c0392b" } else { "#1f4e79" }) {
                            title { (format!("{workload}: {ratio:.2}")) }
                        }
                    }
                }
                @for ratio in 1..=MAX_RATIO {
                    @let tick_x = to_x(ratio.into());
                    text x=(tick_x) y=(TOP_MARGIN - 10) text-anchor="middle" { (ratio) (if ratio == MAX_RATIO { "x+" } else { "x" }) }
                    line x1=(tick_x) x2=(tick_x) y1=(TOP_MARGIN - 6) y2=(height - 8) stroke=(if ratio <= 2 { "#555" } else { "#ddd" }) {}
                }
            }
        };
        chart.into_string() + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratio_compares_medians_with_the_better_peer() {
        let build_sample =
            |&cpu_ns: &f64| Sample { cpu_ns, rate: 1e6, p99_us: cpu_ns / 10.0, engine_ns: 50.0 };
        let build_samples = |values: &[f64]| values.iter().map(build_sample).collect();
        let programs =
            [build_samples(&[900.0, 100.0, 200.0]), build_samples(&[600.0]), build_samples(&[400.0, 600.0])];
        let cells = " 200 | 600 | 500 | 2.50 | 1000 | 20 | 50 | 25% |";
        assert_eq!(format_row(&programs, false), (cells.into(), Some(2.5)));
    }

    #[test]
    fn means_are_geometric() {
        let mut ratios = Ratios::default();
        [("a-1", 1.0), ("a-2", 4.0), ("b", 16.0)]
            .into_iter()
            .for_each(|(name, ratio)| ratios.add(name, ratio));
        assert_eq!(ratios.format_summary().unwrap(), "Geometric means: 4.00 in all; a 2.00, b 16.00.");
    }
}
