//! Finds a file's drive, chooses a transfer's route, and submits the transfer to the drive.

use std::sync::Arc;

use gpuferry_proto::{Route, Tuning};
use parking_lot::RwLock;

use super::{file::FileOnDrive, finish::finish, folders::Folders, gds_trial};
use crate::base::Result;
use crate::drive::Drives;
use crate::engine::{Copier, Copiers};
use crate::policy::{Notes, route};
use crate::resource::{Caller, Label, Purpose, Source, files};
use crate::transfer::{DataPath, Request, Ticket, Transfer};

pub struct Dispatcher {
    pub drives: Arc<Drives>,
    folders: RwLock<Arc<Folders>>,
    copiers: Arc<Copiers>,
}

impl Dispatcher {
    pub fn new(drives: Arc<Drives>, folders: Folders, copiers: Arc<Copiers>) -> Self {
        Self { drives, folders: Arc::new(folders).into(), copiers }
    }

    pub fn folders(&self) -> Arc<Folders> {
        self.folders.read().clone()
    }

    pub fn set_folders(&self, folders: Folders) {
        *self.folders.write() = folders.into();
    }

    /// Opens a file as the caller, and starts its drive if that is not running. This blocks.
    pub fn open(
        &self,
        source: Source,
        label: Arc<Label>,
        purpose: Purpose,
        caller: Arc<Caller>,
    ) -> Result<FileOnDrive> {
        let file = files::open(source, label, purpose, caller)?;
        let drive = self.drives.of(file.state.filesystem, file.filesystem_kind)?;
        Ok(FileOnDrive { file: Arc::new(drive.opens.defer(file)), drive })
    }

    /// Chooses the route and hands the transfer to the file's drive. This never blocks.
    pub fn start(&self, mut request: Request, opened: FileOnDrive, ticket: Ticket) {
        ticket.tracker.set_drive(&opened.drive.name);
        let (profile, on_gpu) = (opened.drive.profile.lock().tuned, request.gpu.is_some());
        let tuned = if on_gpu { profile.gpu } else { profile.host }.unwrap_or_default();
        // A profile is measured on one large range, so it is not applied to many small ones.
        let suits = |tuning: &Tuning| route::average_range(&request.extents) >= tuning.block_size.into();
        if let Some(tuning) = tuned.tuning.filter(suits) {
            request.tuning = request.tuning.or(tuning);
        }
        request.cached &= opened.file.can_use_cache();
        let mut notes = Notes::default();
        let chosen =
            route::choose(request.route, tuned.route(), on_gpu, request.cached, &request.extents, &mut notes);
        match request.gpu.take().map(|gpu| self.copiers.of(gpu, request.write.is_some())) {
            Some(copier) if chosen == Route::Gds => try_gds(request, copier, notes, opened, ticket),
            copier => submit(request, copier.map_or(DataPath::Host, DataPath::Staged), notes, opened, ticket),
        }
    }
}

/// Registers the file with cuFile on a thread pool, and then submits the transfer.
fn try_gds(request: Request, copier: Copier, mut notes: Notes, opened: FileOnDrive, ticket: Ticket) {
    // cuFile is opened on the GPU's pool and the file is registered on the drive's, so that a hang in one
    // does not use up the other's threads.
    let opens = opened.drive.opens.clone();
    let untried = Some(copier.gpu.clone()).filter(|gpu| !gpu.has_tried_cufile());
    let register = move || {
        // A trial moves bytes, which a cancelled transfer and a strict write must not do before they fail. A
        // route that was asked for by name runs without a trial.
        let (asked, write) = (request.route, request.write.is_some());
        let must_not_move = ticket.tracker.is_cancelled() || (request.strict && write);
        let trial = (asked == Route::Auto && !must_not_move).then_some(&request.extents[..]);
        let registered = gds_trial::register(asked, &copier.gpu, &opened, write, trial);
        match route::confirm_gds(asked, registered, &opened.file.label, &mut notes) {
            Ok(Some(file)) => submit(request, DataPath::Gds(copier, file), notes, opened, ticket),
            Ok(None) => submit(request, DataPath::Staged(copier), notes, opened, ticket),
            Err(error) => {
                drop(copier);
                opened.file.drop_here();
                ticket.refuse(error);
            }
        }
    };
    match untried {
        Some(gpu) => gpu.workers.clone().spawn(move || {
            let _ = gpu.cufile();
            opens.spawn(register);
        }),
        None => opens.spawn(register),
    }
}

fn submit(request: Request, data_path: DataPath, notes: Notes, opened: FileOnDrive, ticket: Ticket) {
    let FileOnDrive { file, drive } = opened;
    let transfer = Transfer::new(request, data_path, notes, file, ticket, &drive.engine);
    // The callback's reference keeps the drive from being stopped as unused.
    drive.clone().submit(transfer, Box::new(move |transfer, outcome| finish(&drive, transfer, outcome)));
}
