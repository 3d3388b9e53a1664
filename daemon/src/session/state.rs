//! A session's state, and how the results of its operations change that state and reach the client.

use std::{collections::HashMap, sync::Arc, time::Instant};

use gpuferry_proto::{Completion, Direction, FileState, Process, Stage, Unfinished, event};

use super::client::Client;
use super::context::stopping;
use super::messages::{ClientReport, Message, Query, Report};
use super::outbox::Outbox;
use super::tables::{BufferState, Kind, Operation, Tables};
use crate::{base::Result, drive::RingHandle, resource::Gpu, transfer::Update};

/// A client with more unread events than this is sent only the progress that frees a buffer.
const MAX_QUEUED_PROGRESS: usize = 1024;

pub struct State {
    pub client: Client,
    pub tables: Tables,
    /// The credits left for each priority. They bound the memory and descriptors that transfers hold here.
    pub credits: [u32; 3],
    pub outbox: Outbox,
    /// The GPUs that this client has used, by serial number, kept open for its next buffer.
    pub gpus: HashMap<u64, Arc<Gpu>>,
}

impl State {
    pub fn new(client: Client) -> Self {
        let credits = [client.context.description.limits.unwrap_or_default().credits; 3];
        Self { client, credits, tables: Tables::default(), outbox: Outbox::default(), gpus: HashMap::new() }
    }

    pub fn begin(&mut self, id: u64, operation: Operation) {
        self.credits[operation.priority as usize] -= operation.credits;
        self.client.context.events.work_began(matches!(operation.kind, Kind::Transfer));
        self.tables.insert(id, operation);
    }

    /// Undoes `begin`. Dropping the result returns the operation's charges and its share of a handle.
    fn end(&mut self, id: u64) -> Option<Operation> {
        let operation = self.tables.remove(id)?;
        self.credits[operation.priority as usize] += operation.credits;
        self.client.context.events.work_ended(matches!(operation.kind, Kind::Transfer));
        Some(operation)
    }

    /// Settles which job the client belongs to, now that it names a file.
    pub fn begin_work(&mut self) {
        if self.client.job.begin_work() {
            self.follow_job();
        }
    }

    /// Carries out a new limit or cancel of the client's job. The drives apply limits and priorities by themselves.
    pub fn follow_job(&mut self) {
        if !self.client.job.refresh(&self.client.caller) {
            return;
        }
        if let Some(why) = &self.client.job.cancelled {
            self.cancel_all();
            let atomic = self.tables.handles.values().filter(|handle| handle.opened.file.unpublished);
            atomic.for_each(|handle| handle.opened.discard(why.clone()));
        } else if self.client.job.is_limited {
            self.close_rings();
        }
    }

    pub fn cancel_all(&self) {
        if self.tables.operations().values().fold(false, |any, operation| operation.cancel() | any) {
            self.client.context.dispatcher.drives.notify_cancelled();
        }
    }

    pub fn close_rings(&self) {
        self.tables.operations().values().filter_map(Operation::ring).for_each(RingHandle::close);
    }

    pub fn handle_message(&mut self, message: Message) {
        match message {
            Message::Update(id, Update::Completion(completion)) => self.complete(id, completion),
            Message::Update(id, Update::Progress(progress)) => {
                self.tables.operations().get(&id).and_then(Operation::ring).map(RingHandle::client_woken);
                if progress.reusable || self.outbox.queued() <= MAX_QUEUED_PROGRESS {
                    self.outbox.push(id, event::Kind::Progress(progress));
                }
            }
            Message::Update(id, Update::RingReads(completions)) => {
                let Some(ring) = self.tables.operations().get(&id) else { return };
                self.client.record(ring, &completions);
            }
            Message::Registered(id, buffer) => {
                self.gpus.extend(buffer.gpu.clone().map(|gpu| (gpu.serial, gpu)));
                self.tables.buffers.insert(id, BufferState::Registered(buffer.into()));
                self.reply(id, Ok(None));
            }
            Message::Released(buffer) => {
                if let Some(&BufferState::Releasing(id)) = self.tables.buffers.get(&buffer) {
                    self.tables.buffers.remove(&buffer);
                    self.reply(id, Ok(None));
                }
            }
            Message::Opened(id, handle) => {
                if let Some(why) = self.client.job.cancelled.clone() {
                    return self.reply(id, Err(why));
                }
                self.reply(id, Ok(Some(handle.opened.file.state)));
                self.tables.handles.insert(id, handle.into());
            }
            Message::Done(id, result) => self.reply(id, result.map(|()| None)),
            Message::FoldersChanged => {
                self.outbox.push(0, event::Kind::Changed(self.client.context.describe()))
            }
            Message::Report(query, reply_to) => drop(reply_to.send(self.report(query))),
            Message::DescribeClient(reply_to) => drop(reply_to.send(self.describe_client())),
        }
    }

    fn reply(&mut self, id: u64, result: Result<Option<FileState>>) {
        self.end(id);
        self.outbox.reply(id, result);
    }

    /// Ends a transfer or a ring.
    fn complete(&mut self, id: u64, mut completion: Completion) {
        let Some(operation) = self.end(id) else { return };
        if let Some(error) = &mut completion.error {
            // The shutdown cancelled it, not the client, which may therefore send it to the next daemon.
            if error.errno == libc::ECANCELED && self.client.context.stopped.is_cancelled() {
                *error = stopping();
            } else if let (libc::ECANCELED, Some(why)) = (error.errno, &self.client.job.cancelled) {
                *error = why.clone();
            }
            if let (Some(handle), Direction::Write) = (&operation.handle, operation.direction) {
                handle.failed.get_or_init(|| error.clone());
            }
        }
        if let Kind::Transfer = operation.kind {
            if let Some(error) = &completion.error {
                let pid = self.client.caller.peer.pid;
                tracing::debug!(pid, errno = error.errno, "a transfer failed: {error}");
            }
            self.client.record(&operation, std::slice::from_ref(&completion));
        }
        self.outbox.push(id, event::Kind::Completion(completion));
    }

    /// This also brings the job's account up to date with the transfers that are still running.
    fn describe_client(&mut self) -> ClientReport {
        self.follow_job();
        let (client, mut unfinished, mut unfinished_bytes) = (&mut self.client, 0, 0);
        for transfer in self.tables.transfers_mut() {
            let new = transfer.tracker.bytes().saturating_sub(transfer.counted);
            client.count_bytes(transfer.direction, new);
            transfer.counted += new;
            unfinished += 1;
            unfinished_bytes += transfer.len.saturating_sub(transfer.counted);
        }
        let rings = self.tables.operations().values().filter_map(Operation::ring);
        let (peer, command) = (client.caller.peer, client.job.command.get().cloned().unwrap_or_default());
        ClientReport {
            job: client.job.account.id,
            uid: peer.uid,
            label: client.labels.job.clone(),
            process: Process { pid: peer.pid, command, bytes: client.bytes },
            has_worked: client.job.has_worked(),
            unfinished: unfinished + rings.filter(|ring| ring.has_unfinished_reads()).count() as u64,
            unfinished_bytes,
        }
    }

    /// Lists the unfinished operations on files. A ring counts as one operation while it has unfinished reads.
    fn report(&self, query: Query) -> Report {
        let now = Instant::now();
        let is_wanted = |operation: &&Operation| {
            !matches!(operation.kind, Kind::RegisterOrRelease)
                && operation.ring().is_none_or(RingHandle::has_unfinished_reads)
                && query.newly_idle.is_none_or(|idle| operation.tracker.take_new_stall(idle, now))
        };
        let mut found = Vec::from_iter(self.tables.operations().values().filter(is_wanted));
        found.sort_by_key(|operation| operation.tracker.received);

        let (mut report, folders) = (Report::default(), self.client.context.dispatcher.folders());
        for operation in found {
            let (mut seen, label) =
                (operation.tracker.describe(now), operation.label.clone().unwrap_or_default());
            if operation.ring().is_some() {
                seen = Unfinished { stage: Stage::Storage.into(), bytes: 0, age_ns: seen.idle_ns, ..seen };
            }
            // A file that is not open yet is most likely on its folder's drive.
            if seen.drive.is_empty() {
                seen.drive =
                    folders.get(&label.folder).map(|it| it.drive.name.to_string()).unwrap_or_default();
            }
            report.backlog.add((seen.drive.clone(), seen.stage(), operation.priority), 1, seen.idle_ns);
            if report.oldest.len() < query.limit {
                report.oldest.push(Unfinished {
                    job: self.client.job_name().into(),
                    job_id: self.client.job_id(),
                    scheduled_job: self.client.caller.job.scheduled.clone(),
                    uid: self.client.caller.peer.uid,
                    pid: self.client.caller.peer.pid,
                    folder: label.folder.clone(),
                    path: label.path.clone(),
                    device: operation.device.name().into(),
                    direction: operation.direction.into(),
                    priority: operation.priority.into(),
                    length: operation.len,
                    ..seen
                });
            }
        }
        report
    }
}
