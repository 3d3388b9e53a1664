//! GPU copies. Each GPU has a thread for each direction, with a stream of its own.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    thread::{self, JoinHandle},
};

use crossbeam_channel::{Receiver, Sender};
use gpuferry_gpu::{Context, CopyKind, Event, Stream};
use gpuferry_proto::Error;
use parking_lot::Mutex;

use super::results::{ChunkResult, ResultQueue};
use crate::base::{Result, gpu_error};
use crate::policy::MAX_IN_FLIGHT;
use crate::resource::{Gpu, OpenGpu};

/// Waiting orders go to the driver as one batch, which is closed once it has this many bytes.
const BATCH_BYTES: u64 = 4 << 20;

/// This many batches keep the stream busy. Further orders wait, which makes the next batches larger.
const BATCHES_QUEUED: usize = 3;

/// The copies of one chunk, each as (destination, source, length).
pub struct CopyOrder {
    pub kind: CopyKind,
    pub copies: Vec<(u64, u64, u64)>,
    pub tag: usize,
    pub results: ResultQueue,
}

impl CopyOrder {
    fn bytes(&self) -> u64 {
        self.copies.iter().map(|&(_, _, len)| len).sum()
    }

    fn answer(self, status: Result<()>) {
        self.results.push(ChunkResult { tag: self.tag, bytes: 0, status, copies: self.copies });
    }
}

/// The queues of the two copy threads of each open GPU, by its serial number.
#[derive(Default)]
pub struct Copiers(Mutex<HashMap<u64, [Sender<CopyOrder>; 2]>>);

impl Copiers {
    /// Starts the threads of a GPU that is being opened. They end when it is released. This blocks.
    pub fn start(self: &Arc<Self>, gpu: &OpenGpu) -> Result<()> {
        let ((reads, reader), (writes, writer)) = (start_thread(&gpu.context)?, start_thread(&gpu.context)?);
        let (all, serial) = (self.clone(), gpu.serial);
        all.0.lock().insert(serial, [reads, writes]);
        gpu.on_release.add(move || {
            // Each `Copier` keeps its GPU open, so these are the last senders, and dropping them ends the threads.
            all.0.lock().remove(&serial);
            let _ = (reader.join(), writer.join());
        });
        Ok(())
    }

    /// The copier for a transfer's direction.
    pub fn of(&self, gpu: Arc<Gpu>, write: bool) -> Copier {
        Copier { orders: self.0.lock()[&gpu.serial][usize::from(write)].clone(), gpu }
    }
}

/// Submits copies in one direction to one GPU, and keeps that GPU open.
pub struct Copier {
    orders: Sender<CopyOrder>,
    pub gpu: Arc<Gpu>,
}

impl Copier {
    /// # Safety
    /// The memory of every copy stays valid and otherwise untouched until the result arrives.
    pub unsafe fn submit(&self, order: CopyOrder) {
        self.orders.send(order).expect("a copy thread runs for as long as its GPU is open");
    }
}

fn start_thread(context: &Context) -> Result<(Sender<CopyOrder>, JoinHandle<()>)> {
    let _entered = context.enter().map_err(gpu_error)?;
    let stream = Stream::new(context).map_err(gpu_error)?;
    let events = (0..BATCHES_QUEUED).map(|_| Event::new(context).map_err(gpu_error));
    let spare_events = events.collect::<Result<_>>()?;
    // Room for all that sixteen drives can have in flight.
    let (orders, inbox) = crossbeam_channel::bounded(16 * MAX_IN_FLIGHT);
    let context = context.clone();
    let run = move || {
        // Entering the context once saves the four driver calls that each operation would make to enter it.
        let _entered = context.enter();
        Queue { stream, spare_events, orders: VecDeque::new(), batches: VecDeque::new() }.run(&inbox)
    };
    let thread = thread::Builder::new().name("ferry-copy".into()).spawn(run);
    Ok((orders, thread.map_err(|error| Error::os("cannot start a copy thread", error))?))
}

/// The copy thread's state.
struct Queue {
    stream: Stream,
    spare_events: Vec<Event>,
    /// The orders that have not been answered, oldest first.
    orders: VecDeque<CopyOrder>,
    /// For each batch on the stream, its number of orders and the event that marks its end.
    batches: VecDeque<(usize, Event)>,
}

impl Queue {
    /// Queues what has arrived, and then waits for the oldest batch, so that the stream stays busy.
    fn run(mut self, inbox: &Receiver<CopyOrder>) {
        loop {
            if self.orders.is_empty() {
                let Ok(order) = inbox.recv() else { return };
                self.orders.push_back(order);
            }
            self.orders.extend(inbox.try_iter());
            let queued = self.batches.iter().map(|(count, _)| count).sum();
            match self.spare_events.pop_if(|_| queued < self.orders.len()) {
                Some(event) => self.queue_batch(queued, event),
                None => self.finish_oldest_batch(),
            }
        }
    }

    fn queue_batch(&mut self, first: usize, event: Event) {
        let (kind, mut bytes) = (self.orders[first].kind, 0);
        let fits = |order: &&CopyOrder| {
            let has_room = bytes < BATCH_BYTES;
            bytes += order.bytes();
            has_room && order.kind == kind
        };
        let batch = first..first + self.orders.range(first..).take_while(fits).count();
        let copies = self.orders.range(batch.clone()).flat_map(|order| order.copies.iter().copied());
        // SAFETY: the caller of `submit` keeps the memory until the result, which is sent after the copies end.
        match unsafe { self.stream.copy(kind, copies) }.and_then(|()| self.stream.record(&event)) {
            Ok(()) => self.batches.push_back((batch.len(), event)),
            Err(error) => self.answer(batch, event, Err(error)),
        }
    }

    fn finish_oldest_batch(&mut self) {
        if let Some((count, event)) = self.batches.pop_front() {
            let result = event.synchronize();
            self.answer(0..count, event, result);
        }
    }

    fn answer(&mut self, batch: std::ops::Range<usize>, event: Event, result: gpuferry_gpu::Result<()>) {
        // After a failure some copies may still be queued, and they must end before the result is sent.
        let result = result.inspect_err(|_| drop(self.stream.synchronize())).map_err(gpu_error);
        self.orders.drain(batch).for_each(|order| order.answer(result.clone()));
        self.spare_events.push(event);
    }
}
