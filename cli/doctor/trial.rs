//! Transfers known bytes by one route, and checks what arrives.

use std::{fs, io::Read, path::PathBuf};

use anyhow::{Result, bail, ensure};
use gpuferry_client::{
    Buffer, Completion, Device, FileRef, Open, Route, Sharing, Transfer, WriteMode, blocking::Client,
};
use rand::{RngCore, SeedableRng, rngs::SmallRng};

use crate::pieces::common_prefix;

/// The search for an existing file to read stops after this many directory entries.
const MAX_ENTRIES: usize = 10_000;

pub struct Outcome {
    /// The completion of the read of the whole file.
    pub done: Completion,
    pub wrote: bool,
}

/// A test of one folder. It writes an atomic file that is never committed, so it leaves nothing behind. If it
/// cannot write there, it reads an existing file instead.
pub struct Trial<'a> {
    client: &'a Client,
    scratch: FileRef,
    len: usize,
    pub unwritable: Option<gpuferry_client::Error>,
    existing: Option<PathBuf>,
}

fn random(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::from_os_rng().fill_bytes(&mut bytes);
    bytes
}

impl<'a> Trial<'a> {
    pub fn new(client: &'a Client, folder: &FileRef, len: usize) -> Result<Self> {
        let scratch = folder.join("gpuferry-doctor")?;
        let opened = client.open(Open::write(&scratch, WriteMode::Atomic).expected_size(len as u64));
        let refusals = [libc::EACCES, libc::EPERM, libc::EROFS, libc::ENOSPC, libc::EDQUOT];
        let unwritable = match opened.and_then(|handle| client.close(handle)) {
            Err(error) if !refusals.contains(&error.errno()) => bail!(error),
            result => result.err(),
        };
        let root = client.as_async().local_path(folder).ok().filter(|_| unwritable.is_some());
        let entries = root.into_iter().flat_map(|root| walkdir::WalkDir::new(root).same_file_system(true));
        let files = entries.take(MAX_ENTRIES).flatten().filter(|entry| entry.file_type().is_file());
        let size =
            |path: &PathBuf| Some(fs::File::open(path).ok()?.metadata().ok()?.len()).filter(|&it| it > 0);
        let sized = files.map(walkdir::DirEntry::into_path).filter_map(|path| Some((size(&path)?, path)));
        Ok(Self { client, scratch, len, unwritable, existing: sized.max().map(|(_, path)| path) })
    }

    pub fn has_file(&self) -> bool {
        self.unwritable.is_none() || self.existing.is_some()
    }

    /// GPU memory on the host route is copied by the client.
    pub fn run(&self, device: Device, route: Route) -> Result<Outcome> {
        let (open, bytes) = match &self.existing {
            Some(path) => {
                let mut bytes = Vec::new();
                fs::File::open(path)?.take(self.len as u64).read_to_end(&mut bytes)?;
                (Open::read(FileRef::local(path)), bytes)
            }
            None => (Open::write(&self.scratch, WriteMode::Atomic), random(self.len)),
        };
        let file = self.client.open(open.device(device))?;
        let (memory, wrote) = (Buffer::new(device, bytes.len())?, self.existing.is_none());
        let read = |memory: &Buffer, route, from: usize, at: usize, len: usize| -> Result<Completion> {
            let (mut expected, mut seen) = (random(memory.len()), vec![0; memory.len()]);
            memory.copy_from(0, &expected)?;
            let transfer = Transfer::read(&file).segment(from as u64, memory.slice(at, len));
            let done = self.client.run(transfer.route(route).sharing(Sharing::Never))?;
            expected[at..][..len].copy_from_slice(&bytes[from..][..len]);
            memory.copy_to(0, &mut seen)?;
            let wrong = || common_prefix(&seen, &expected);
            ensure!(seen == expected, "byte {} is wrong after a read by {}", wrong(), done.route);
            Ok(done)
        };
        if wrote {
            memory.copy_from(0, &bytes)?;
            self.client.run(Transfer::write(&file).segment(0, &memory).route(route))?;
            self.client.flush(&file)?;
            // Read back by the host route, so that a matching fault in the read cannot hide one in the write.
            read(&Buffer::new(Device::Host, bytes.len())?, Route::Host, 0, 0, bytes.len())?;
        }
        let done = read(&memory, route, 0, 0, bytes.len())?;
        // Also try a misaligned range, short enough not to be logged as a fallback.
        read(&memory, route, bytes.len() / 3, bytes.len() / 7, (bytes.len() / 5).min(100_001))?;
        self.client.close(file)?;
        Ok(Outcome { done, wrote })
    }
}
