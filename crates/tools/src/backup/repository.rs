//! The files of one group or cluster in a directory or an S3 bucket.
//!
//! | Path under `REPOSITORY/NAME` | Contents |
//! |---|---|
//! | `backups/ID/started` | Nothing. It makes an interrupted backup visible. |
//! | `backups/ID/INDEX.rdb` | A part |
//! | `backups/ID/manifest.json` | Written last, and deleted first |
//! | `archive/*.segment1` | A segment |
//!
//! No other file is ever read or deleted.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::catalog::{Archive, Backup, Catalog, Segment};
use super::error::BackupError;
use crate::Error;

pub(super) const MANIFEST_FILE: &str = "manifest.json";
pub(super) const MARKER_FILE: &str = "started";
const BACKUPS_DIRECTORY: &str = "backups";
const ARCHIVE_DIRECTORY: &str = "archive";
const S3_SCHEME: &str = "s3://";
const READ_CHUNK_BYTES: u64 = 4 << 20;
pub(super) const MAX_CONCURRENT_REQUESTS: usize = 4;
/// The library's 30 s would fail large parts on a slow network.
const S3_REQUEST_TIMEOUT: &str = "300s";

// A doc comment here would appear in --help.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Repository")]
pub(crate) struct RepositoryOptions {
    /// The name under which the backups are stored [default: the group's name, or "cluster"]
    #[arg(long)]
    pub name: Option<String>,
    /// Without AWS_ACCESS_KEY_ID, use the role of this instance, container or pod
    #[arg(long)]
    instance_credentials: bool,
}

#[derive(Clone)]
pub(crate) struct Repository {
    store: Arc<dyn ObjectStore>,
    /// As the user has given it.
    location: String,
    name: String,
    /// `None` for S3.
    directory: Option<PathBuf>,
}

/// Whether `source` names a repository, as opposed to a server's files.
pub(crate) fn is_repository(source: &std::path::Path) -> bool {
    let has_backups = |entry: fs::DirEntry| {
        let backups = fs::read_dir(entry.path().join(BACKUPS_DIRECTORY)).into_iter().flatten().flatten();
        backups.into_iter().any(|backup| backup.file_name().to_str().is_some_and(Backup::is_id))
    };
    source.to_string_lossy().contains("://")
        || fs::read_dir(source).into_iter().flatten().flatten().any(has_backups)
}

pub(super) fn format_part_file(index: usize) -> String {
    format!("{index}.rdb")
}

fn is_backup_file(name: &str) -> bool {
    let is_part = name.strip_suffix(".rdb").is_some_and(|index| index.parse::<usize>().is_ok());
    is_part || name == MANIFEST_FILE || name == MARKER_FILE
}

fn open_s3(location: &str, options: &RepositoryOptions) -> Result<Arc<dyn ObjectStore>, BackupError> {
    let path = &location[S3_SCHEME.len()..];
    let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
    let prefix = Path::parse(prefix).ok().filter(|_| !bucket.is_empty());
    let prefix = prefix.ok_or_else(|| BackupError::InvalidRepository(location.into()))?;
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    if builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_none() && !options.instance_credentials {
        return Err(BackupError::NoCredentials(location.into()));
    }
    if std::env::var_os("AWS_TIMEOUT").is_none() {
        builder =
            builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), S3_REQUEST_TIMEOUT);
    }
    let endpoint = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint]
        .iter()
        .find_map(|key| builder.get_config_value(key));
    // The HTTP client cannot be built on a host without CA certificates, unless it is told not to load them.
    if endpoint.is_some_and(|url| url.starts_with("http://")) && !options.instance_credentials {
        builder =
            builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::NoSystemCertificates), "true");
    }
    // This fails only if a provider is installed already.
    let _ = kvd_net::tls::create_provider().install_default();
    let store = builder.build().map_err(|error| {
        // Only the innermost error says why an HTTP client cannot be built.
        let mut cause: &dyn std::error::Error = &error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        BackupError::InvalidClient { repository: location.into(), cause: cause.to_string() }
    })?;
    Ok(Arc::new(PrefixStore::new(store, prefix)))
}

impl Repository {
    /// Creates the directory if there is none.
    pub async fn create(
        location: &str,
        options: &RepositoryOptions,
        default_name: &str,
    ) -> Result<Self, Error> {
        let create_directory = |path: PathBuf| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)
                .map_err(|cause| Error::File { path, cause })
        };
        if !location.contains("://") {
            create_directory(location.into())?;
        }
        let repository = Self::open(location, options, Some(default_name)).await?;
        // The repository's own directory may be readable by others.
        repository
            .directory
            .as_ref()
            .map(|root| create_directory(root.join(&repository.name)))
            .transpose()?;
        Ok(repository)
    }

    /// Without `--name` and `default_name`, the repository must have exactly one name.
    pub async fn open(
        location: &str,
        options: &RepositoryOptions,
        default_name: Option<&str>,
    ) -> Result<Self, Error> {
        let (store, directory): (Arc<dyn ObjectStore>, _) = if location.starts_with(S3_SCHEME) {
            (open_s3(location, options)?, None)
        } else if location.contains("://") {
            return Err(BackupError::InvalidRepository(location.into()).into());
        } else {
            let path =
                fs::canonicalize(location).map_err(|cause| Error::File { path: location.into(), cause })?;
            let store = LocalFileSystem::new_with_prefix(&path)
                .map_err(|cause| BackupError::Storage { repository: location.into(), cause: cause.into() })?;
            (Arc::new(store.with_fsync(true)), Some(path))
        };
        let location = location.trim_end_matches('/').into();
        let mut repository = Self { store, location, name: String::new(), directory };
        repository.name = match options.name.as_deref().or(default_name) {
            Some(name) => name.into(),
            None => match <[String; 1]>::try_from(repository.list_names().await?) {
                Ok([name]) => name,
                Err(names) => return Err(repository.build_name_error(names).into()),
            },
        };
        let name = &repository.name;
        let is_valid = (1..=128).contains(&name.len())
            && !name.starts_with('.')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if is_valid { Ok(repository) } else { Err(BackupError::InvalidName(name.clone()).into()) }
    }

    pub fn get_name(&self) -> &str {
        &self.name
    }

    /// Returns `REPOSITORY/NAME`.
    pub fn format_location(&self) -> String {
        format!("{}/{}", self.location, self.name)
    }

    pub fn format_path(&self, path: &Path) -> String {
        format!("{}/{path}", self.location)
    }

    pub fn build_error(&self, cause: object_store::Error) -> Error {
        BackupError::Storage { repository: self.location.clone(), cause: cause.into() }.into()
    }

    async fn list_names(&self) -> Result<Vec<String>, Error> {
        let list = async |prefix| self.store.list_with_delimiter(prefix).await;
        let mut names = Vec::new();
        for prefix in &list(None).await.map_err(|cause| self.build_error(cause))?.common_prefixes {
            // Other directories, such as lost+found, may be unreadable.
            let children =
                self.store.list_with_delimiter(Some(prefix)).await.map(|list| list.common_prefixes);
            if children.is_ok_and(|children| {
                children.iter().any(|child| child.filename() == Some(BACKUPS_DIRECTORY))
            }) {
                names.extend(prefix.filename().map(String::from));
            }
        }
        names.sort();
        Ok(names)
    }

    fn build_name_error(&self, names: Vec<String>) -> BackupError {
        if names.is_empty() || names.contains(&self.name) {
            BackupError::NoBackup(self.format_location())
        } else {
            BackupError::AmbiguousName { repository: self.location.clone(), names }
        }
    }

    /// Returns the error for a catalog without a backup, which lists the other names.
    pub async fn build_no_backup_error(&self) -> Error {
        self.build_name_error(self.list_names().await.unwrap_or_default()).into()
    }

    pub fn get_backup_path(&self, id: &str, file: &str) -> Path {
        Path::from_iter([&self.name, BACKUPS_DIRECTORY, id, file])
    }

    pub fn get_segment_path(&self, segment: &Segment) -> Path {
        Path::from_iter([&self.name, ARCHIVE_DIRECTORY, &segment.to_file_name()])
    }

    /// Returns the files under `directory`, each with the remaining components of its path.
    async fn list_files(&self, directory: &[&str]) -> Result<Vec<(Vec<String>, ObjectMeta)>, Error> {
        let prefix = Path::from_iter([&*self.name].into_iter().chain(directory.iter().copied()));
        let files = self.store.list(Some(&prefix)).map_ok(|file| {
            let components = file.location.parts().skip(directory.len() + 1);
            (Vec::from_iter(components.map(|part| part.as_ref().to_owned())), file)
        });
        files.try_collect().await.map_err(|cause| self.build_error(cause))
    }

    /// Reads the manifests, and leaves the archive empty.
    pub async fn read_backups(&self) -> Result<Catalog, Error> {
        let mut files_by_id: BTreeMap<String, BTreeMap<String, ObjectMeta>> = BTreeMap::new();
        for (components, file) in self.list_files(&[BACKUPS_DIRECTORY]).await? {
            if let Ok([id, name]) = <[String; 2]>::try_from(components)
                && Backup::is_id(&id)
                && is_backup_file(&name)
            {
                files_by_id.entry(id).or_default().insert(name, file);
            }
        }
        let reads = stream::iter(files_by_id).map(async |(id, files)| {
            let manifest = match files.get(MANIFEST_FILE) {
                Some(file) => self.try_read_file(&file.location).await?,
                None => None,
            };
            Ok::<_, Error>((id, files, manifest))
        });
        let mut catalog = Catalog::default();
        for (id, files, manifest) in
            reads.buffered(4 * MAX_CONCURRENT_REQUESTS).try_collect::<Vec<_>>().await?
        {
            let Some(manifest) = manifest else {
                let times = files.values().map(|file| file.last_modified.timestamp_micros().max(0) as u64);
                catalog.incomplete.insert(id, times.max().unwrap_or(0));
                continue;
            };
            let backup =
                Backup::from_manifest(&id, &manifest).map_err(|error| error.to_string()).and_then(|backup| {
                    let mut sizes =
                        backup.parts.iter().map(|part| (format_part_file(part.index), part.size_bytes));
                    match sizes.find(|(name, size)| files.get(name).map(|file| file.size) != Some(*size)) {
                        Some((name, size)) => {
                            Err(format!("its file {name} is missing, or does not have {size} bytes"))
                        }
                        None => Ok(backup),
                    }
                });
            match backup {
                Ok(backup) => catalog.backups.push(backup),
                Err(problem) => drop(catalog.damaged.insert(id, problem)),
            }
        }
        catalog.backups.sort_by_key(|backup| backup.end_micros);
        Ok(catalog)
    }

    pub async fn read_catalog(&self) -> Result<Catalog, Error> {
        let catalog = self.read_backups().await?;
        let files = self.list_files(&[ARCHIVE_DIRECTORY]).await?;
        let segments = files.into_iter().filter_map(|(components, _)| match &components[..] {
            [name] => Segment::from_file_name(name),
            _ => None,
        });
        Ok(Catalog { archive: Archive::new(segments.collect()), ..catalog })
    }

    /// Returns `None` if there is no such file.
    async fn try_read_file(&self, path: &Path) -> Result<Option<Vec<u8>>, Error> {
        match async { self.store.get(path).await?.bytes().await }.await {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(self.build_error(cause)),
        }
    }

    /// Returns the contents, once they have matched the checksum.
    pub async fn read_segment(&self, segment: &Segment) -> Result<Vec<u8>, Error> {
        let path = self.get_segment_path(segment);
        let problem = match self.try_read_file(&path).await? {
            Some(contents) if Segment::compute_checksum(&contents) == segment.checksum => {
                return Ok(contents);
            }
            Some(_) => "it does not match its checksum",
            None => "it has been deleted",
        };
        Err(BackupError::Damaged { file: self.format_path(&path), problem }.into())
    }

    /// Yields the first `len` bytes of a file. Each chunk is a request of its own, which can be retried.
    pub fn read_chunks(&self, path: &Path, len: u64) -> impl Stream<Item = Result<Vec<u8>, Error>> {
        let reads = stream::iter((0..len).step_by(READ_CHUNK_BYTES as usize)).map(move |start| async move {
            let chunk = self.store.get_range(path, start..len.min(start + READ_CHUNK_BYTES)).await;
            chunk.map(Vec::from).map_err(|cause| self.build_error(cause))
        });
        reads.buffered(MAX_CONCURRENT_REQUESTS)
    }

    /// The file appears complete or not at all.
    pub async fn write_file(&self, path: &Path, contents: Vec<u8>) -> Result<(), Error> {
        self.store.put(path, contents.into()).await.map(drop).map_err(|cause| self.build_error(cause))
    }

    pub async fn begin_upload(&self, path: &Path) -> Result<Box<dyn MultipartUpload>, Error> {
        self.store.put_multipart(path).await.map_err(|cause| self.build_error(cause))
    }

    /// Another run may have deleted the files already.
    pub async fn delete_files(&self, paths: Vec<Path>) -> Result<(), Error> {
        let mut results = self.store.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(result) = results.next().await {
            match result {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(cause) => return Err(self.build_error(cause)),
            }
        }
        Ok(())
    }

    pub async fn delete_backup(&self, id: &str) -> Result<(), Error> {
        self.delete_files(vec![self.get_backup_path(id, MANIFEST_FILE)]).await?;
        let files = self.list_files(&[BACKUPS_DIRECTORY, id]).await?.into_iter();
        let own_files =
            files.filter(|(components, _)| matches!(&components[..], [name] if is_backup_file(name)));
        self.delete_files(own_files.map(|(_, file)| file.location).collect()).await?;
        let Some(root) = &self.directory else { return Ok(()) };
        // The library hides the `FILE#N` of an upload that was killed.
        let directory = root.join(&self.name).join(BACKUPS_DIRECTORY).join(id);
        for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name
                .split_once('#')
                .is_some_and(|(file, number)| is_backup_file(file) && number.parse::<u64>().is_ok())
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        // This fails if the directory has other files.
        let _ = fs::remove_dir(directory);
        Ok(())
    }
}
