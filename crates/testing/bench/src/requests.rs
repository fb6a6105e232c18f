//! Requests, encoded before the measurement so that the generator only has to send them.

use std::io::Write;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use sha1::{Digest, Sha1};

use crate::workloads::Workload;

/// The load repeats after this many passes over the workload's commands, or this many bytes. Both grow for a
/// workload with more keys.
const MAX_PASSES: usize = 1_000_000;
const MAX_BYTES: usize = 128 << 20;
const SETUP_PIPELINE: usize = 2000;
const SETUP_PART_LEN: usize = 100_000;

#[derive(Clone, Copy)]
struct Batch {
    end_offset: usize,
    command_count: usize,
}

#[derive(Default)]
pub struct Requests {
    bytes: Vec<u8>,
    batches: Vec<Batch>,
    /// Commands after the last batch.
    pending_count: usize,
}

impl Requests {
    /// Builds the commands that create a workload's dataset, lazily and in parts.
    pub fn build_setup(workload: &Workload) -> impl Iterator<Item = Self> {
        let build_load_request = |command, argument: &str| {
            let mut requests = Self { pending_count: 1, ..Self::default() };
            kvd_resp::encode_request(&mut requests.bytes, [command, "LOAD", argument]);
            requests.end_batch(1);
            requests
        };
        let module = workload.find_module_path().map(|path| build_load_request("MODULE", &path));
        let script = workload.script.map(|script| build_load_request("SCRIPT", script));
        let parts = workload.setup.iter().flat_map(move |command| {
            let key_count = if command.contains("%k") { workload.key_count } else { 1 };
            let member_count = if command.contains("%m") { workload.member_count } else { 1 };
            let mut template = Template::new(command, workload);
            (0..key_count * member_count).step_by(SETUP_PART_LEN).map(move |first_index| {
                let mut requests = Self::default();
                for index in (first_index..key_count * member_count).take(SETUP_PART_LEN) {
                    let key = index / member_count;
                    let member = index % member_count;
                    let other_member = (key + member * 7919) % workload.member_count;
                    requests.push(&mut template, TemplateParams { key, member, other_member });
                    requests.end_batch(SETUP_PIPELINE);
                }
                requests.end_batch(1);
                requests
            })
        });
        module.into_iter().chain(script).chain(parts)
    }

    /// The measured commands, over all the keys in a random order.
    pub fn build_load(workload: &Workload) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        let mut keys: Vec<usize> =
            (0..MAX_PASSES.max(workload.key_count)).map(|pass| pass % workload.key_count).collect();
        keys.shuffle(&mut rng);
        let mut templates: Vec<_> =
            workload.commands.iter().map(|command| Template::new(command, workload)).collect();
        let mut requests = Self::default();
        for key in keys {
            let mut choose_member = || rng.random_range(0..workload.member_count);
            let params = TemplateParams { key, member: choose_member(), other_member: choose_member() };
            templates.iter_mut().for_each(|template| requests.push(template, params));
            requests.end_batch(workload.pipeline);
            if requests.bytes.len() > MAX_BYTES * workload.key_count.div_ceil(MAX_PASSES).min(6) {
                break;
            }
        }
        requests
    }

    pub fn batch_count(&self) -> usize {
        self.batches.len()
    }

    /// The bytes of a batch and the number of commands in it. The index wraps around.
    pub fn get_batch(&self, index: usize) -> (&[u8], usize) {
        let index = index % self.batches.len();
        let start = index.checked_sub(1).map_or(0, |previous| self.batches[previous].end_offset);
        let Batch { end_offset, command_count } = self.batches[index];
        (&self.bytes[start..end_offset], command_count)
    }

    fn push(&mut self, template: &mut Template, params: TemplateParams) {
        kvd_resp::encode_request(&mut self.bytes, template.render(params));
        self.pending_count += 1;
    }

    fn end_batch(&mut self, min_commands: usize) {
        if self.pending_count >= min_commands {
            self.batches.push(Batch {
                end_offset: self.bytes.len(),
                command_count: std::mem::take(&mut self.pending_count),
            });
        }
    }
}

#[derive(Clone, Copy)]
struct TemplateParams {
    key: usize,
    member: usize,
    other_member: usize,
}

struct Template {
    patterns: Vec<Vec<u8>>,
    args: Vec<Vec<u8>>,
    value: Vec<u8>,
    script_id: String,
}

impl Template {
    fn new(command: &str, workload: &Workload) -> Self {
        let patterns =
            kvd_resp::split_args(command.as_bytes()).expect("a workload's command has balanced quotes");
        let digest = Sha1::digest(workload.script.unwrap_or_default());
        Self {
            args: patterns.clone(),
            patterns,
            value: (b'a'..=b'z').cycle().take(workload.value_len).collect(),
            script_id: digest.iter().map(|byte| format!("{byte:02x}")).collect(),
        }
    }

    /// [`Workload`] explains the placeholders.
    fn render(&mut self, TemplateParams { key, member, other_member }: TemplateParams) -> &[Vec<u8>] {
        for (arg, pattern) in self.args.iter_mut().zip(&self.patterns) {
            arg.clear();
            let mut parts = pattern.split(|&byte| byte == b'%');
            arg.extend(parts.next().unwrap_or_default());
            for part in parts {
                let result = match part[0] {
                    b'k' => write!(arg, "{key:010}"),
                    b'm' => write!(arg, "{member}"),
                    b'n' => write!(arg, "{other_member}"),
                    b'x' => write!(arg, "13.{:03}", member % 1000),
                    b'y' => write!(arg, "52.{:03}", member / 1000),
                    b'v' => arg.write_all(&self.value),
                    b'r' => {
                        let mut rng = Xoshiro256PlusPlus::seed_from_u64((key + member) as u64);
                        let start = arg.len();
                        arg.resize(start + self.value.len(), 0);
                        Ok(rng.fill(&mut arg[start..]))
                    }
                    b's' => arg.write_all(self.script_id.as_bytes()),
                    placeholder => {
                        panic!("a workload has the unknown placeholder %{}", char::from(placeholder))
                    }
                };
                result.expect("writing to a Vec succeeds");
                arg.extend(&part[1..]);
            }
        }
        &self.args
    }
}
