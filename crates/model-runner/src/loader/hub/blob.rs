//! Downloads a file's content into the cache, and verifies it against its size and its ETag.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressStyle};
use reqwest::StatusCode;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::client::{Client, FileMetadata, HubError, get_root_cause};

const SHA1_LENGTH: usize = 40;
const SHA256_LENGTH: usize = 64;
const PARTIAL_SUFFIX: &str = ".incomplete";

/// The hub's ETag is a large file's SHA-256, or a small file's git object id. Any other ETag matches.
pub fn matches_etag(path: &Path, etag: &str) -> io::Result<bool> {
    fn compute_digest(mut hasher: impl Digest + Write, mut file: File) -> io::Result<String> {
        io::copy(&mut io::BufReader::with_capacity(1 << 20, &mut file), &mut hasher)?;
        Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }
    let file = File::open(path)?;
    Ok(match etag.len() {
        SHA256_LENGTH => compute_digest(Sha256::new(), file)? == etag,
        SHA1_LENGTH => {
            compute_digest(Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)? == etag
        }
        _ => true,
    })
}

pub fn verify_content(path: &Path, FileMetadata { etag, size, .. }: &FileMetadata) -> Result<(), HubError> {
    let actual_size = fs::metadata(path)?.len();
    match *size {
        Some(size) if size != actual_size => Err(HubError::Transfer(format!("received {actual_size} of {size} bytes"))),
        // A mirror's own ETag can have the length of a git object id, so that is trusted only when there is no size.
        Some(_) if etag.len() != SHA256_LENGTH => Ok(()),
        _ if matches_etag(path, etag)? => Ok(()),
        _ => Err(HubError::Transfer(format!("the content does not have the checksum {etag}"))),
    }
}

/// A temporary file with the permissions of an ordinary one, so that other users of the cache can read it.
pub fn create_temporary_file(directory: &Path, prefix: &str) -> io::Result<NamedTempFile> {
    fs::create_dir_all(directory)?;
    let mut builder = tempfile::Builder::new();
    builder.prefix(prefix).suffix(PARTIAL_SUFFIX).make_in(directory, |path| File::create_new(path))
}

/// The download goes to a private file, because on a network volume a lock may not exclude another host.
pub fn download_blob(client: &Client, metadata: &FileMetadata, directory: &Path) -> Result<(), HubError> {
    let blob_path = directory.join(&metadata.etag);
    let mut partial = create_temporary_file(directory, &format!("{}.", metadata.etag))?;
    // An interrupted download leaves its file for the next one to resume from.
    partial.disable_cleanup(true);
    let result = copy_longest_partial(&partial, directory, &metadata.etag).map_err(HubError::from).and_then(|()| {
        let get_size = || partial.as_file().metadata().map_or(0, |file| file.len());
        client.retry(|| resume_download(client, metadata, &partial), get_size)?;
        partial.as_file().sync_all()?;
        Ok(fs::rename(partial.path(), &blob_path)?)
    });
    // Another replica may have finished first, and deleted this partial file.
    if result.is_err() && verify_content(&blob_path, metadata).is_err() {
        return result;
    }
    for path in list_partials(directory, &metadata.etag)? {
        let _ = fs::remove_file(path);
    }
    Ok(())
}

fn list_partials(directory: &Path, etag: &str) -> io::Result<Vec<PathBuf>> {
    let is_partial = |name: &str| name.starts_with(&format!("{etag}.")) && name.ends_with(PARTIAL_SUFFIX);
    let entries = fs::read_dir(directory)?.flatten();
    Ok(entries.filter(|entry| entry.file_name().to_str().is_some_and(is_partial)).map(|entry| entry.path()).collect())
}

/// Copies and does not rename, because the file's owner may still be writing to it.
fn copy_longest_partial(partial: &NamedTempFile, directory: &Path, etag: &str) -> io::Result<()> {
    let others = list_partials(directory, etag)?.into_iter().filter(|path| path != partial.path());
    let longest =
        others.filter_map(|path| File::open(path).ok()).max_by_key(|file| file.metadata().map_or(0, |file| file.len()));
    longest.map_or(Ok(()), |mut longest| io::copy(&mut longest, &mut partial.as_file()).map(drop))
}

fn resume_download(client: &Client, metadata: &FileMetadata, partial: &NamedTempFile) -> Result<(), HubError> {
    let mut file = partial.as_file();
    let clear = |mut file: &File| file.set_len(0).and_then(|()| file.rewind());
    let offset = file.stream_position()?;
    if metadata.size.is_none_or(|size| offset < size) {
        let mut response = match client.get_from_offset(&metadata.url, offset) {
            Err(HubError::Status { status: StatusCode::RANGE_NOT_SATISFIABLE, .. }) => {
                clear(file)?;
                client.get_from_offset(&metadata.url, 0)?
            }
            response => response?,
        };
        if response.status() != StatusCode::PARTIAL_CONTENT {
            clear(file)?;
        }
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        let bar = ProgressBar::new(metadata.size.unwrap_or(0)).with_style(style.expect("a valid template"));
        bar.set_position(file.stream_position()?);
        let mut buffer = vec![0; 1 << 20];
        // Not `io::copy`, because only read errors are transient.
        while let count @ 1.. =
            response.read(&mut buffer).map_err(|error| HubError::Transfer(get_root_cause(&error)))?
        {
            file.write_all(&buffer[..count])?;
            bar.inc(count as u64);
        }
    }
    let result = verify_content(partial.path(), metadata);
    // A short file can be resumed. Any other mismatch is damage.
    if result.is_err() && metadata.size <= Some(file.stream_position()?) {
        clear(file)?;
    }
    result
}
