//! After the drive has moved a transfer's bytes, this syncs or commits the file and completes the ticket.

use std::{sync::Arc, time::Instant};

use gpuferry_proto::{Error, Stage, WriteMode};

use crate::drive::Drive;
use crate::resource::File;
use crate::transfer::{Failure, Outcome, Transfer};

/// Called on the I/O thread when no chunk is in flight. Whatever can block goes to one of the drive's pools.
pub fn finish(drive: &Drive, mut transfer: Box<Transfer>, outcome: Outcome) {
    transfer.request.buffers.clear();
    transfer.ticket.tracker.enter(Stage::Sync);
    let blocks = matches!(outcome.failure, Some(Failure::EndOfFile))
        || (transfer.rules.write && !transfer.request.on_handle)
        || needs_new_version(&transfer)
        || needs_writeback(&transfer, &outcome);
    match transfer.ends_with_sync().then_some(&drive.syncs).or(blocks.then_some(&drive.opens)) {
        Some(workers) => workers.spawn(move || complete(transfer, outcome, File::drop_here)),
        None => complete(transfer, outcome, drop),
    }
}

/// Whether written pages may still be only in this host's cache of a network filesystem.
fn needs_writeback(transfer: &Transfer, outcome: &Outcome) -> bool {
    transfer.rules.write && outcome.cached > 0 && transfer.file.may_be_remote()
}

fn needs_new_version(transfer: &Transfer) -> bool {
    transfer.rules.write && transfer.end > 0 && transfer.file.in_cache.is_some()
}

fn complete(transfer: Box<Transfer>, mut outcome: Outcome, close: fn(Arc<File>)) {
    if needs_new_version(&transfer) && outcome.first_issued.is_some() {
        transfer.file.touch();
    }
    let error = match (outcome.failure.take(), transfer.request.write) {
        (Some(failure), _) => {
            outcome.bytes = outcome.bytes.min(transfer.longest_prefix);
            Some(explain(&transfer, failure))
        }
        (None, None) => None,
        (None, Some(mode)) => {
            transfer.file.note_written(transfer.end);
            let started = Instant::now();
            let result = match mode {
                WriteMode::InPlace if needs_writeback(&transfer, &outcome) => transfer.file.write_back(),
                WriteMode::InPlace => Ok(()),
                WriteMode::Sync => transfer.file.sync(),
                WriteMode::Atomic => transfer.file.commit(!transfer.request.skips_directory_sync),
            };
            if transfer.ends_with_sync() {
                outcome.sync = started.elapsed();
            }
            // Which bytes were lost is not known, so none count as done.
            result.inspect_err(|_| outcome.bytes = 0).err()
        }
    };
    let (ticket, completion) = transfer.into_completion(&outcome, error, close);
    ticket.complete(completion);
}

fn explain(transfer: &Transfer, failure: Failure) -> Error {
    let label = &transfer.file.label;
    match failure {
        Failure::Error(error) => error,
        Failure::Storage(offset, Error { errno, message, .. }) => {
            let verb = if transfer.rules.write { "write" } else { "read" };
            let is_full = matches!(errno, libc::ENOSPC | libc::EDQUOT);
            let remedy = if is_full { "; free some space and write it again" } else { "" };
            Error::new(errno, format!("cannot {verb} {label} at offset {offset}: {message}{remedy}"))
        }
        Failure::EndOfFile => {
            transfer.file.size().map_or_else(|error| error, |size| Error::past_end(label, transfer.end, size))
        }
    }
}
