//! Compiled scripts by SHA-1.

use kvd_lua::{CompiledFunction, CompiledId, Flags, Interpreter};

use crate::FastMap;

/// The maximum number of cached scripts that were sent only with EVAL.
const MAX_EVAL_SCRIPT_COUNT: usize = 500;

/// A SHA-1 in lower-case hex.
pub type Sha = [u8; 40];

pub fn parse_sha(arg: &[u8]) -> Option<Sha> {
    let mut sha = Sha::try_from(arg).ok()?;
    sha.make_ascii_lowercase();
    Some(sha)
}

struct Script {
    compiled: CompiledFunction,
    /// For SCRIPT SHOW.
    source: Box<[u8]>,
    /// `None` if the script has no shebang.
    declared_flags: Option<Flags>,
    last_use: u64,
}

#[derive(Default)]
pub struct ScriptCache {
    /// Created on first use. A running script takes it out.
    pub interpreter: Option<Interpreter>,
    /// Scripts from SCRIPT LOAD, which stay until SCRIPT FLUSH.
    pinned: FastMap<Sha, Script>,
    evictable: FastMap<Sha, Script>,
    use_counter: u64,
    /// The total length of the scripts' sources.
    source_bytes: usize,
}

impl ScriptCache {
    pub fn len(&self) -> usize {
        self.pinned.len() + self.evictable.len()
    }

    pub fn count_memory(&self) -> usize {
        self.interpreter.as_ref().map_or(0, Interpreter::used_memory) + self.source_bytes
    }

    fn get(&self, sha: &Sha) -> Option<&Script> {
        self.pinned.get(sha).or_else(|| self.evictable.get(sha))
    }

    pub fn contains(&self, sha: &Sha) -> bool {
        self.get(sha).is_some()
    }

    pub fn get_source(&self, sha: &Sha) -> Option<&[u8]> {
        self.get(sha).map(|script| &*script.source)
    }

    pub fn get_declared_flags(&self, sha: &[u8]) -> Option<Flags> {
        self.get(&parse_sha(sha)?)?.declared_flags
    }

    /// Looks up a script to run, and marks it as recently used.
    #[inline]
    pub fn touch(&mut self, sha: &Sha) -> Option<(CompiledId, Option<Flags>)> {
        let script = self.pinned.get_mut(sha).or_else(|| self.evictable.get_mut(sha))?;
        self.use_counter += 1;
        script.last_use = self.use_counter;
        Some((script.compiled.id(), script.declared_flags))
    }

    /// Inserts an evictable script.
    pub fn insert(
        &mut self,
        sha: Sha,
        source: &[u8],
        compiled: CompiledFunction,
        declared_flags: Option<Flags>,
    ) {
        self.use_counter += 1;
        self.source_bytes += source.len();
        self.evictable.insert(
            sha,
            Script { compiled, source: source.into(), declared_flags, last_use: self.use_counter },
        );
    }

    /// Exempts a script from eviction.
    pub fn pin(&mut self, sha: &Sha) {
        self.pinned.extend(self.evictable.remove_entry(sha));
    }

    /// Evicts the least recently used script if there are more than `MAX_EVAL_SCRIPT_COUNT`. Returns whether
    /// it did.
    pub fn evict_lru(&mut self) -> bool {
        if self.evictable.len() <= MAX_EVAL_SCRIPT_COUNT {
            return false;
        }
        let lru_sha = self.evictable.iter().min_by_key(|(_, script)| script.last_use).map(|(sha, _)| *sha);
        let evicted_script = lru_sha.and_then(|sha| self.evictable.remove(&sha));
        evicted_script.inspect(|script| self.source_bytes -= script.source.len()).is_some()
    }
}
