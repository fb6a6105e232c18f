//! Function libraries. Each has a separate interpreter, so it can be loaded or dropped on any thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvd_lua::{Function, INVALID_NAME_ERROR, Interpreter, Kind, is_valid_name};
use parking_lot::Mutex;

use super::{MEMORY_LIMIT_BYTES, split_shebang};
use crate::parse::truncate_for_error;
use crate::{Error, FastMap, Result, err};

pub(super) struct Library {
    pub name: String,
    pub source: Vec<u8>,
    pub functions: Vec<Function>,
    /// Locked while one of the functions runs.
    pub interpreter: Mutex<Interpreter>,
}

impl Library {
    /// Returns the name in a library's shebang, and its code.
    pub fn parse_shebang(source: &[u8]) -> Result<(String, &[u8])> {
        if !source.starts_with(b"#!") {
            return Err(Error::new("ERR Missing library metadata"));
        }
        let (tokens, code) = split_shebang(source).ok_or(Error::new("ERR Invalid library metadata"))?;
        let mut name = None;
        for token in &tokens[1..] {
            let value = token.split_at_checked(5).filter(|(key, _)| key.eq_ignore_ascii_case(b"name="));
            let (_, value) =
                value.ok_or_else(|| err!("Invalid metadata value given: {}", truncate_for_error(token)))?;
            if name.replace(value).is_some() {
                return Err(Error::new("ERR Invalid metadata value, name argument was given multiple times"));
            }
        }
        let name = name.ok_or(Error::new("ERR Library name was not given"))?;
        if !is_valid_name(name) {
            return Err(Error::new(INVALID_NAME_ERROR));
        }
        match &tokens[0][2..] {
            engine if engine.eq_ignore_ascii_case(b"lua") => Ok((String::from_utf8_lossy(name).into(), code)),
            engine => Err(err!("Engine '{}' not found", truncate_for_error(engine))),
        }
    }

    pub fn load(source: Vec<u8>, seed: u64, timeout: Option<Duration>) -> Result<Arc<Self>> {
        let (name, code) = Self::parse_shebang(&source)?;
        let mut interpreter = Interpreter::new(Kind::Functions, seed, MEMORY_LIMIT_BYTES);
        let functions =
            interpreter.load_library(code, timeout).map_err(|error| Error::from_string(error.to_string()))?;
        if functions.is_empty() {
            return Err(Error::new("ERR No functions registered"));
        }
        Ok(Arc::new(Self { name, source, functions, interpreter: Mutex::new(interpreter) }))
    }
}

/// A set of libraries whose functions all have different names.
#[derive(Clone, Default)]
pub struct Libraries {
    by_name: BTreeMap<String, Arc<Library>>,
    /// Maps a lower-case function name to its library and its index in that library.
    functions: FastMap<Vec<u8>, (Arc<Library>, usize)>,
}

fn build_function_key(function: &Function) -> Vec<u8> {
    function.name.to_ascii_lowercase().into_bytes()
}

impl Libraries {
    /// Loads the libraries of a snapshot. `seed` is for `math.random`.
    pub fn load(sources: Vec<Vec<u8>>, seed: u64) -> Result<Self> {
        let mut libraries = Self::default();
        for (source, index) in sources.into_iter().zip(0..) {
            libraries.insert(Library::load(source, seed.wrapping_add(index), None)?)?;
        }
        Ok(libraries)
    }

    pub(super) fn library_count(&self) -> usize {
        self.by_name.len()
    }

    pub(super) fn function_count(&self) -> usize {
        self.functions.len()
    }

    /// Excludes a library whose function is running.
    pub(super) fn count_memory(&self) -> usize {
        self.iter().filter_map(|library| Some(library.interpreter.try_lock()?.used_memory())).sum()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Library>> {
        self.by_name.values()
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// Finds a function by case-insensitive `name`. Returns its library and its index in that library.
    #[inline]
    pub(super) fn find_function(&self, name: &[u8]) -> Option<&(Arc<Library>, usize)> {
        self.functions.get(name).or_else(|| self.functions.get(&name.to_ascii_lowercase()))
    }

    /// Replaces any library of the same name. On an error nothing changes.
    pub(super) fn insert(&mut self, library: Arc<Library>) -> Result {
        let has_conflict = |function: &&Function| {
            self.find_function(&build_function_key(function))
                .is_some_and(|(other_library, _)| other_library.name != library.name)
        };
        if let Some(function) = library.functions.iter().find(has_conflict) {
            return Err(err!("Function {} already exists", function.name));
        }
        self.remove(&library.name);
        let indexed_functions = library.functions.iter().enumerate();
        self.functions.extend(
            indexed_functions
                .map(|(index, function)| (build_function_key(function), (library.clone(), index))),
        );
        self.by_name.insert(library.name.clone(), library);
        Ok(())
    }

    /// Returns whether the library existed.
    pub(super) fn remove(&mut self, name: &str) -> bool {
        let Some(library) = self.by_name.remove(name) else { return false };
        for function in &library.functions {
            self.functions.remove(&build_function_key(function));
        }
        true
    }
}
