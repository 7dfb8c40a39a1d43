//! Files from the Hugging Face hub, through the cache that its other clients share.
//!
//! The `hf-hub` crate is not used because it neither verifies nor resumes a download.

mod blob;
mod client;
mod settings;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytesize::ByteSize;
use reqwest::StatusCode;

use self::blob::{create_temporary_file, download_blob, matches_etag, verify_content};
use self::client::{Client, FileMetadata, HubError};
use self::settings::Settings;
use crate::LoadError;

/// Cached files up to this size are checked against their ETag at every start. Larger ones record their own length.
const MAX_HASHED_SIZE: u64 = 1 << 20;

/// One commit of one model.
pub struct Hub {
    model_id: String,
    revision: String,
    settings: Settings,
    /// The model's directory in the cache: `blobs`, `snapshots` of links to them, and `refs`.
    directory_name: String,
    /// Fixed by the first file that is found, so that all files come from one commit.
    commit: OnceLock<String>,
    client: OnceLock<Client>,
}

impl Hub {
    pub fn new(model_id: &str, revision: &str) -> Self {
        Self {
            model_id: model_id.into(),
            revision: revision.into(),
            settings: Settings::from_environment(),
            directory_name: format!("models--{}", model_id.replace('/', "--")),
            commit: OnceLock::new(),
            client: OnceLock::new(),
        }
    }

    fn get_path(&self, components: &[&str]) -> PathBuf {
        self.settings.cache_directory.join(&self.directory_name).join(components.iter().collect::<PathBuf>())
    }

    fn get_cached_commit(&self) -> String {
        let read_reference = || Some(fs::read_to_string(self.get_path(&["refs", &self.revision])).ok()?.trim().into());
        self.commit.get().cloned().or_else(read_reference).unwrap_or(self.revision.clone())
    }

    pub fn find_cached(&self, name: &str) -> Option<PathBuf> {
        Some(self.get_path(&["snapshots", &self.get_cached_commit(), name])).filter(|path| path.is_file())
    }

    /// Opens a file, which is downloaded if it is not cached or is damaged. `None` if the model has no such file.
    pub fn open_file<T>(
        &self,
        name: &str,
        open: impl Fn(&Path) -> Result<T, LoadError>,
    ) -> Result<Option<T>, LoadError> {
        let mut cached_result = None;
        if let Some(path) = self.find_cached(name) {
            let _ = self.commit.set(self.get_cached_commit());
            let result = open(&path);
            if result.is_ok() && !is_damaged(&path) {
                return result.map(Some);
            }
            cached_result = Some(result);
        }
        // The hub's clients note here that a commit lacks a file.
        let absence_marker = self.commit.get().map(|commit| self.get_path(&[".no_exist", commit, name]));
        if cached_result.is_none() && absence_marker.as_ref().is_some_and(|marker| marker.exists()) {
            return Ok(None);
        }
        match (self.download_file(name), cached_result, absence_marker) {
            (Ok(path), ..) => open(&path).map(Some),
            (Err(error), Some(cached_result), _) => {
                tracing::warn!("the cached {name} may be damaged, and cannot be downloaded again: {error}");
                cached_result.map(Some)
            }
            (Err(HubError::Status { status: StatusCode::NOT_FOUND, .. }), None, Some(marker)) => {
                // Only saves a request next time, so a read-only cache may refuse it.
                let _ = create_parent(&marker).and_then(|()| fs::write(marker, ""));
                Ok(None)
            }
            (Err(error), None, _) => Err(LoadError::Missing(self.describe_error(name, &error))),
        }
    }

    fn describe_error(&self, name: &str, error: &HubError) -> String {
        let Self { model_id, revision, .. } = self;
        match error {
            HubError::Status { status, .. } if matches!(status.as_u16(), 401 | 403 | 404) => format!(
                "model {model_id} is not a folder, and {error} for its {name} at revision {revision}: check the \
                 spelling, and for a gated or private model accept its terms and set HF_TOKEN"
            ),
            _ => format!("cannot download {name} of {model_id}: {error}"),
        }
    }

    fn get_metadata(&self, name: &str) -> Result<(&Client, FileMetadata), HubError> {
        if self.client.get().is_none() {
            let _ = self.client.set(Client::new(&self.settings)?);
        }
        let client = self.client.get().expect("it was just set");
        if self.commit.get().is_none() {
            let commit = client.get_metadata(&self.model_id, &self.revision, name)?.commit;
            let _ = self.commit.set(commit);
        }
        Ok((client, client.get_metadata(&self.model_id, &self.get_cached_commit(), name)?))
    }

    fn download_file(&self, name: &str) -> Result<PathBuf, HubError> {
        let resolves_revision = self.commit.get().is_none();
        let (client, metadata) = self.get_metadata(name)?;
        let commit = self.get_cached_commit();
        let etag = &metadata.etag;

        // The lock only saves a duplicate download, so a file system may refuse it.
        let lock_path = self.settings.cache_directory.join(format!(".locks/{}/{etag}.lock", self.directory_name));
        let _lock = create_parent(&lock_path)
            .and_then(|()| File::create(lock_path))
            .and_then(|file| file.lock().map(|()| file));
        if verify_content(&self.get_path(&["blobs", etag]), &metadata).is_err() {
            let size = ByteSize(metadata.size.unwrap_or(0));
            tracing::info!(model = self.model_id, file = name, %size, "downloading");
            download_blob(client, &metadata, &self.get_path(&["blobs"]))?;
        }

        // Each rename is atomic, so replicas never see a missing link or an empty reference.
        let link_path = self.get_path(&["snapshots", &commit, name]);
        let target = format!("{}../blobs/{etag}", "../".repeat(name.split('/').count()));
        create_parent(&link_path)?;
        let link =
            tempfile::Builder::new().make_in(self.get_path(&[]), |path| std::os::unix::fs::symlink(&target, path))?;
        link.persist(&link_path).map_err(|error| error.error)?;
        if resolves_revision && commit != self.revision {
            let reference_path = self.get_path(&["refs", &self.revision]);
            let mut reference = create_temporary_file(&self.get_path(&[]), "reference")?;
            reference.write_all(commit.as_bytes())?;
            create_parent(&reference_path)?;
            reference.persist(reference_path).map_err(|error| error.error)?;
        }
        Ok(link_path)
    }
}

/// A snapshot's file is a link to a blob, whose name is its ETag.
fn is_damaged(path: &Path) -> bool {
    let Ok(target) = fs::read_link(path) else { return false };
    let etag = target.file_name().unwrap_or_default().to_string_lossy();
    fs::metadata(path).is_ok_and(|file| file.len() <= MAX_HASHED_SIZE) && !matches_etag(path, &etag).unwrap_or(false)
}

fn create_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
