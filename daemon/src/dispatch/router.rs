//! Chooses a transfer's route, and submits the transfer to its file's drive.

use std::sync::Arc;

use gpuferry_proto::{Completion, Route, Tuning};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{file::FileOnDrive, finish::finish, gds_trial};
use crate::drive::Drives;
use crate::engine::{Copier, Copiers};
use crate::policy::{Notes, route};
use crate::transfer::{DataPath, Listener, Request, Ticket, Tracker, Transfer, Update};

#[derive(Clone)]
pub struct Router {
    pub drives: Arc<Drives>,
    pub copiers: Arc<Copiers>,
}

/// Passes a completion to the task that waits for it.
struct Waiter(Mutex<Option<oneshot::Sender<Completion>>>);

impl Listener for Waiter {
    fn update(&self, _: u64, update: Update) {
        if let Update::Completion(completion) = update
            && let Some(sender) = self.0.lock().take()
        {
            drop(sender.send(completion));
        }
    }
}

impl Router {
    /// Starts a transfer for a task. The transfer uses its memory until the future is ready, so the task must
    /// not drop the future earlier.
    pub fn run(
        &self,
        request: Request,
        opened: FileOnDrive,
        tracker: Arc<Tracker>,
    ) -> impl Future<Output = Completion> + use<> {
        let (sender, completion) = oneshot::channel();
        self.start(request, opened, Ticket::new(0, Arc::new(Waiter(Some(sender).into())), tracker));
        async { completion.await.expect("every ticket is completed") }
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
