mod loading;
mod peers;
mod rewriting;
mod runtime;

use std::fs;
use std::path::PathBuf;

use kvd_config::{Config, ConfigError, Endpoint, Program, Settings, load_config};
use tempfile::TempDir;

/// A config file in a temporary directory. It is loaded as a sentinel's if its name begins with `s`.
struct ConfigFile {
    dir: TempDir,
    path: PathBuf,
    program: Program,
}

impl ConfigFile {
    fn new(name: &str, contents: impl AsRef<[u8]>) -> Self {
        let dir = TempDir::new().unwrap();
        let program = if name.starts_with('s') { Program::Sentinel } else { Program::Server };
        Self { path: dir.path().join(name), dir, program }.with_file(name, contents)
    }

    /// Adds a file to the same directory. `$DIR` in `contents` is replaced by that directory's path.
    fn with_file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        let contents = match str::from_utf8(contents.as_ref()) {
            Ok(text) => text.replace("$DIR", self.dir.path().to_str().unwrap()).into_bytes(),
            Err(_) => contents.as_ref().to_vec(),
        };
        fs::write(self.dir.path().join(name), contents).unwrap();
        self
    }

    fn try_load(&self, flags: &[&str]) -> Result<Config, ConfigError> {
        load_config(self.program, [&[self.path.to_str().unwrap()], flags].concat())
    }

    #[track_caller]
    fn load(&self) -> Config {
        self.try_load(&[]).unwrap_or_else(|error| panic!("{error}\n{}", self.read_text()))
    }

    #[track_caller]
    fn load_error(&self) -> String {
        self.try_load(&[]).unwrap_err().to_string().replace(&format!("{}/", self.dir.path().display()), "")
    }

    fn read_text(&self) -> String {
        fs::read_to_string(&self.path).unwrap().replace(self.dir.path().to_str().unwrap(), "$DIR")
    }
}

fn get_setting(settings: &Settings, name: &str) -> String {
    String::from_utf8(settings.get(|candidate| candidate == name).remove(0).1).unwrap()
}

fn to_byte_pairs<'a>(pairs: &[(&'a str, &'a str)]) -> Vec<(&'a [u8], &'a [u8])> {
    pairs.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect()
}

fn make_endpoint(host: &str, port: u16) -> Endpoint {
    Endpoint { host: host.into(), port }
}

/// The line that Redis writes for `requirepass secret`.
const DEFAULT_USER: &str = "user default on sanitize-payload \
    #2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b ~* &* +@all\n";
